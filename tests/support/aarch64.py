"""Debian's PoCL for aarch64, unpacked in build/ without being installed, and run under qemu."""

import os
import shlex
import subprocess

from tests.support.c_runner import ROOT

HOME = (ROOT / "build").resolve() / "aarch64"
SYSTEM = HOME / "root"
PACKAGES = ("ocl-icd-libopencl1", "pocl-opencl-icd")


def _unpack():
    for folder in ("lists/partial", "archives/partial", "root", "bin", "vendors"):
        (HOME / folder).mkdir(parents=True, exist_ok=True)
    (HOME / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures::": "arm64",
        "APT::Sandbox::User": "root",
        "Dir::State::lists": HOME / "lists",
        "Dir::State::status": HOME / "status",
        "Dir::Cache": HOME,
        "Dir::Cache::archives": HOME / "archives",
        "Debug::NoLocking": 1,
    }
    apt = ["apt-get", "-qq", "-y", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *PACKAGES], check=True)
    for package in (HOME / "archives").glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, SYSTEM], check=True)
        package.unlink()
    for link in (path for path in SYSTEM.rglob("*") if path.is_symlink() and path.readlink().is_absolute()):
        target = SYSTEM / link.readlink().relative_to("/")
        link.unlink()
        link.symlink_to(os.path.relpath(target, link.parent))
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
