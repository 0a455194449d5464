"""Builds the C runner, and calls its library from Python."""

import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "runtime" / "c"
LIBRARY_SOURCES = sorted(SOURCES.glob("netconv_*.c"))
PROGRAM_SOURCES = sorted(SOURCES.glob("*.c"))
STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror")
SANITIZERS = ("-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


def build(sources, *flags, compiler="cc", libraries=("-ldl", "-lm")):
    """Returns the built file. It is kept between runs, under the digest of all that goes into it."""
    contents = [path.read_bytes() for path in (*sources, *sorted(SOURCES.glob("*.h")))]
    digest = hashlib.sha256(repr((compiler, flags, contents)).encode()).hexdigest()[:16]
    path = ROOT / "build" / "test-cache" / "c" / f"{digest}.exe"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        own = path.with_name(f"{digest}-{os.getpid()}.exe")
        command = [compiler, *STRICT, *flags, f"-I{SOURCES}", *sources, *libraries, "-o", own]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        own.replace(path)
    return path


def program():
    return build(PROGRAM_SOURCES, "-O2")


@cache
def linker_alone():
    """A folder for the path. PoCL needs a linker to build a program."""
    (folder := ROOT / "build" / "test-cache" / "c" / "path").mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "ld").symlink_to(shutil.which("ld"))
    return str(folder)


def netconv_run(*arguments, status=0, executable=None, environment=(), **options):
    """Runs the program with no Python on the path, and with none of the variables that netconv has set."""
    clean = {"PATH": linker_alone(), "NETCONV_CACHE_DIR": os.environ["NETCONV_CACHE_DIR"], "HOME": os.environ["HOME"]}
    command = [str(each) for each in (executable or program(), *arguments)]
    finished = subprocess.run(command, env=clean | dict(environment), capture_output=True, text=True, **options)
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished


def run_program(plan, runs, folder, *flags, **options):
    """Makes all the runs in one process, and returns the list of outputs of each."""
    arguments = []
    for number, feeds in enumerate(runs):
        arguments += ["--next"] if number else []
        for position, (name, array) in enumerate(feeds.items()):
            np.save(path := folder / f"in-{number}-{position}.npy", array)
            arguments.append(f"--input={name}={path}")
    netconv_run(plan, *arguments, "--output", folder / "out", *flags, **options)
    folders = [folder / "out", *(folder / "out" / str(number) for number in range(1, len(runs)))]
    return [[np.load(each / f"{n}.npy") for n in range(len(list(each.glob("*.npy"))))] for each in folders]


class Options(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("device", "library", "cache_folder")),
        *(("context", c_void_p), ("queue", c_void_p), ("seed", c_uint64), ("skips_warm_up", c_int)),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("type", c_int), ("rank", c_int), ("shape", c_int64 * 16)),
        *(("data", c_void_p), ("buffer", c_void_p)),
    )

    @classmethod
    def of(cls, name, array, buffer=None):
        data = None if buffer else array.ctypes.data
        kind = type_names().index(array.dtype.name)
        return cls(name and name.encode(), kind, array.ndim, array.shape, data, buffer and buffer.int_ptr)

    def array(self):
        array = np.empty(self.shape[: self.rank], type_names()[self.type])
        ctypes.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


class CError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@cache
def library():
    loaded = ctypes.CDLL(build(LIBRARY_SOURCES, "-O2", "-shared", "-fPIC"))
    loaded.netconv_type_name.restype = loaded.netconv_notice.restype = c_char_p
    loaded.netconv_output.restype = POINTER(c_char_p)
    return loaded


@cache
def type_names():
    return [library().netconv_type_name(number).decode() for number in range(13)]


def call(function, *arguments):
    message = ctypes.create_string_buffer(1024)
    if status := getattr(library(), function)(*arguments, message):
        raise CError(status, message.value.decode(errors="replace"))


class CSession:
    """Has the methods of `netconv.Session`. The plan is a path, or its bytes."""

    def __init__(self, plan, device=None, **options):
        self.handle = c_void_p()
        if device:  # the drivers are loaded already, and the C library numbers their devices alike
            options["device"] = str(device.index).encode()
        options = Options(**options)
        if isinstance(plan, bytes):
            self._bytes = plan
            call("netconv_open_memory", plan, c_size_t(len(plan)), byref(options), byref(self.handle))
        else:
            call("netconv_open", os.fsencode(plan), byref(options), byref(self.handle))

    def __del__(self):
        library().netconv_close(self.handle)

    def run_tensors(self, inputs, outputs=None):
        outputs = outputs or (Tensor * library().netconv_output_count(self.handle))()
        call("netconv_run", self.handle, (Tensor * len(inputs))(*inputs), len(inputs), outputs)
        return outputs

    def run(self, feeds):
        arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        outputs = self.run_tensors([Tensor.of(name, array) for name, array in arrays.items()])
        return {output.name.decode(): output.array() for output in outputs}

    def read_state(self, name):
        call("netconv_read_state", self.handle, name.encode(), byref(tensor := Tensor()))
        return tensor.array()

    def reorder_state(self, indices, axes):
        count = len(indices)
        call("netconv_reorder_state", self.handle, (c_int * count)(*indices), count, (c_int * len(axes))(*axes))

    def reset(self):
        library().netconv_reset(self.handle)

    def check(self):
        call("netconv_check", self.handle, byref(compared := c_int()))
        return compared.value

    @property
    def notice(self):
        return library().netconv_notice(self.handle).decode()
