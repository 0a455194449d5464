"""Debian's builds of Mesa's OpenCL drivers, unpacked in build/ without being installed."""

import os
import shutil
import subprocess
import sys

from tests.support import debian
from tests.support.c_runner import netconv_run, program

MESA_22, MESA_25 = "bookworm", "trixie"
LLVMPIPE = ("RUSTICL_ENABLE=llvmpipe", "LP_CL=1")
# The real driver describes this card and compiles for it, but its launches do nothing.
MOCK_RADEON = ("AMDGPU_GPU_ID=polaris10", "LD_PRELOAD=libamdgpu_noop_drm_shim.so")
RUSTICL_RADEON = ("RUSTICL_ENABLE=radeonsi", *MOCK_RADEON)
_PACKAGES = {MESA_22: ["mesa-opencl-icd"], MESA_25: ["mesa-opencl-icd", "mesa-drm-shim"]}


class Mesa:
    """Runs programs that see Clover, Rusticl and the further drivers named, and no others."""

    def __init__(self, release, variables, further=()):
        home = debian.BUILD / f"mesa-{release}"
        if not (unpacked := home / "unpacked").exists():
            debian.unpack(home, _PACKAGES[release], release=release)
            unpacked.touch()
        (vendors := home / "-".join(["vendors", *further])).mkdir(exist_ok=True)
        for library in ("libMesaOpenCL.so.1", "libRusticlOpenCL.so.1", *further):
            (vendors / f"{library}.icd").write_text(f"{library}\n")
        # Mesa looks for its files in fixed places, so they are laid over /usr in a private mount namespace.
        script = f'{shutil.which("mount")} -t overlay overlay -o "lowerdir=$0/usr:/usr" /usr && exec "$@"'
        namespace = [shutil.which("unshare"), "--map-root-user", "--mount", "/bin/sh", "-c", script, home / "root"]
        settings = [f"OCL_ICD_VENDORS={vendors}", f"XDG_CACHE_HOME={home / 'cache'}", *variables]
        self._start = [*namespace, shutil.which("env"), *settings]

    def python(self, *arguments, status=0):
        hidden = ("OCL_ICD_FILENAMES", "RUSTICL_ENABLE")
        environment = {name: value for name, value in os.environ.items() if name not in hidden}
        command = [str(each) for each in (*self._start, sys.executable, *arguments)]
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert finished.returncode == status, finished.stdout + finished.stderr
        return finished

    def netconv(self, *arguments, status=0):
        return self.python("-m", "netconv", *arguments, status=status)

    def netconv_run(self, *arguments, status=0):
        return netconv_run(*self._start[1:], program(), *arguments, executable=self._start[0], status=status)
