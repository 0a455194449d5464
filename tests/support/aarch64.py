"""Debian's PoCL for aarch64, unpacked in build/ without being installed, and run under qemu."""

import shlex

from tests.support import debian

HOME = debian.BUILD / "aarch64"
SYSTEM = HOME / "root"
PACKAGES = ("ocl-icd-libopencl1", "pocl-opencl-icd")


def _unpack():
    debian.unpack(HOME, PACKAGES, architecture="arm64")
    for folder in ("bin", "vendors"):
        (HOME / folder).mkdir(exist_ok=True)
    # PoCL starts a linker, which must be one that the host can run.
    folders = [*SYSTEM.glob("**/lib/aarch64-linux-gnu"), *SYSTEM.glob("usr/lib/gcc/aarch64-linux-gnu/*")]
    linker = shlex.join(["/usr/bin/lld", "-flavor", "gnu", f"--sysroot={SYSTEM}", *(f"-L{each}" for each in folders)])
    for name in ("ld", "aarch64-linux-gnu-ld"):
        (script := HOME / "bin" / name).write_text(f'#!/bin/sh\nexec {linker} "$@"\n')
        script.chmod(0o755)
    (HOME / "vendors" / "pocl.icd").write_text("libpocl.so.2\n")


def emulator():
    """Returns the start of a command that runs an aarch64 program, and its environment."""
    if not (HOME / "vendors" / "pocl.icd").exists():
        _unpack()
    environment = {"OCL_ICD_VENDORS": str(HOME / "vendors"), "PATH": str(HOME / "bin")}
    environment["POCL_CACHE_DIR"] = str(HOME / "pocl-cache")
    libraries = f"LD_LIBRARY_PATH={SYSTEM}/usr/lib/aarch64-linux-gnu"  # PoCL looks for its files from its own path
    return ["/usr/bin/qemu-aarch64-static", "-cpu", "cortex-a72", "-L", SYSTEM, "-E", libraries], environment
