"""Builds OpenCL programs, and keeps them in memory and in the user's cache folder."""

import contextlib
import hashlib
import os
import threading
import warnings
import weakref
from collections import OrderedDict
from pathlib import Path

from netconv.base.cache_folder import cache_folder, mark_used, trim, write_whole
from netconv.runtime.device.opencl import cl
from netconv.runtime.device.versions import language_for

_DIGEST_BYTES = 32
MOST_PROGRAMS = 512  # a driver may hold megabytes for each
_MOST_BYTES_ON_DISK = 2 << 30
_BUILDS_PER_TRIM = 256  # trimming looks at every file, so it does not follow every build


def offers_exact_division(device: cl.Device) -> bool:
    """Whether division can be rounded correctly. Otherwise it may be 2.5 ulp off, and the driver refuses the option."""
    return bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


def build_options(source: str, device: cl.Device) -> list[str]:
    """Returns the compiler's options. None is for fast math, which assumes that NaN and infinity never occur."""
    major, minor = language_for(source, device)
    options = [f"-cl-std=CL{major}.{minor}", "-cl-mad-enable", "-w"]
    if offers_exact_division(device):
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    return options


class ProgramCache:
    def __init__(self, context: cl.Context, device: cl.Device, identity: str) -> None:
        self._context = context
        self._device = device
        self._identity = identity
        # Each with its idle kernels, the least recently used first.
        self._programs: OrderedDict[str, tuple[cl.Program, list[cl.Kernel]]] = OrderedDict()
        self._lock = threading.RLock()
        self.loaded = 0  # built or restored so far
        self._builds = 0

    def __contains__(self, source: str) -> bool:
        return source in self._programs

    def is_stored(self, source: str) -> bool:
        return os.path.exists(self._path(source))

    def _path(self, source: str) -> Path:
        key = "\n".join([self._identity, *build_options(source, self._device), source])
        return cache_folder() / "programs" / hashlib.sha256(key.encode()).hexdigest()

    def get(self, source: str) -> cl.Program:
        with self._lock:
            if source not in self._programs:
                path = self._path(source)
                self._keep(source, self._restore(source, path) or self._build(source, path))
            self._programs.move_to_end(source)
            return self._programs[source][0]

    def binary(self, source: str) -> bytes:
        return _binary_of(self.get(source))

    def adopt(self, source: str, binary: bytes) -> None:
        """Takes a plan's binary of the program. If the driver refuses that, `get` builds the source as usual."""
        with self._lock, contextlib.suppress(cl.Error):
            if source not in self._programs:
                self._keep(source, self._built(source, cl.Program(self._context, [self._device], [binary])))

    def _keep(self, source: str, program: cl.Program) -> None:
        self._programs[source] = program, []
        self.loaded += 1
        if len(self._programs) > MOST_PROGRAMS:
            self._programs.popitem(last=False)

    def _built(self, source: str, program: cl.Program) -> cl.Program:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log every success
            program.build(build_options(source, self._device))
        return program

    def kernel(self, source: str, name: str, owner: object) -> cl.Kernel:
        """Returns a kernel object that is the owner's alone while that lives. Afterwards it is used again."""
        with self._lock:
            program, idle = self.get(source), self._programs[source][1]
            kernel = idle.pop() if idle else cl.Kernel(program, name)
        weakref.finalize(owner, idle.append, kernel)
        return kernel

    def _restore(self, source: str, path: Path) -> cl.Program | None:
        """Loads a cached binary. Its file starts with its digest, since drivers may crash on a damaged one."""
        with contextlib.suppress(OSError, cl.Error):
            stored = path.read_bytes()
            binary = stored[_DIGEST_BYTES:]
            if hashlib.sha256(binary).digest() == stored[:_DIGEST_BYTES]:
                mark_used(path)
                return self._built(source, cl.Program(self._context, [self._device], [binary]))
        return None

    def _build(self, source: str, path: Path) -> cl.Program:
        program = self._built(source, cl.Program(self._context, source))
        # The cache only saves time, so a full or read-only one is no error.
        with contextlib.suppress(OSError, cl.Error):
            binary = _binary_of(program)
            write_whole(path, hashlib.sha256(binary).digest() + binary)
            if not self._builds % _BUILDS_PER_TRIM:
                trim(path.parent, _MOST_BYTES_ON_DISK)
            self._builds += 1
        return program


def _binary_of(program: cl.Program) -> bytes:
    """Some Mali drivers compile only when a kernel is made, so a binary that is read earlier saves no time."""
    kernels = program.all_kernels()
    (binary,) = program.binaries
    del kernels
    return bytes(binary)


def build_problem(error: cl.Error, device: cl.Device) -> str:
    """Returns the line of a build log that names the problem."""
    lines = str(error).splitlines()
    if complaint := next((line for line in lines if "error" in line.lower()), None):
        return complaint.strip()
    if "NVIDIA" in device.vendor:
        return f"{lines[0]}. The log is empty, as when libnvidia-nvvm is not on the library path."
    return f"{lines[0]}."
