"""Intel's, AMD's and NVIDIA's GPU compilers, which tell without a GPU where a kernel keeps its values."""

import hashlib
import inspect
import json
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from netconv.base.cache_folder import write_whole
from tests.support import debian
from tests.support.public_models import from_wheel

_INTEL = debian.BUILD / "ocloc"
_PTXAS = Path(shutil.which("ptxas") or debian.BUILD / "ptxas")
_CLANG = ("clang-15", "-x", "cl", "-O3", "-S")


class Resources(NamedTuple):
    """What a kernel takes. Spills and private arrays are both kept in global memory."""

    registers: int  # 32-bit ones, of a work-item
    spilled_bytes: int
    private_bytes: int


def resources(architecture, source, divides_exactly=True):
    """Compiles the source with the runtime's options. The answer is kept for as long as the compiler stays the same."""
    compile_for = _intel if architecture in ("kbl", "tgllp") else _amd if architecture.startswith("gfx") else _nvidia
    options = ["-cl-std=CL1.2", "-cl-mad-enable", "-w"]
    if divides_exactly:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    key = "\n".join([_versions(), inspect.getsource(compile_for), architecture, *options, source])
    path = debian.BUILD / "registers" / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cl").write_text(source)
            write_whole(path, json.dumps(compile_for(architecture, options, Path(folder))).encode())
    return Resources(*json.loads(path.read_text()))


def prepare():
    """Fetches the compilers that `make cross-tools` does not. Installed, Intel's would be a driver that all see."""
    if not (unpacked := _INTEL / "unpacked").exists():
        debian.unpack(_INTEL, ["intel-opencl-icd"])
        unpacked.touch()
    if not _PTXAS.exists():
        write_whole(_PTXAS, from_wheel("nvidia-cuda-nvcc-cu12", "12.9.86", "nvidia/cuda_nvcc/bin/ptxas").read())
        _PTXAS.chmod(0o755)


@cache
def _versions():
    intel = (_INTEL / "unpacked").stat().st_mtime
    return repr((intel, _run([_CLANG[0], "--version"]), _run([_PTXAS, "--version"])))


def _intel(architecture, options, folder):
    system = _INTEL / "root" / "usr"
    command = [system / "bin" / "ocloc", "compile", "-file", "kernel.cl", "-device", architecture]
    variables = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    variables["LD_LIBRARY_PATH"] = str(system / "lib" / "x86_64-linux-gnu")
    _run([*command, "-options", " ".join(options)], folder, variables)
    # After a spill, it compiles again with fewer optimizations, and numbers that attempt.
    path = max(folder.glob("*_entry_*.asm"), key=lambda each: ("_1_simd" in each.name, _simd_width(each)))
    assembly, width = path.read_text(), _simd_width(path)
    # A thread has 128 registers of 32 bytes, and runs 8, 16 or 32 work-items. It is only given a width that fits.
    sizes = (re.search(rf"^//\.{kind} size (\d+)", assembly, re.MULTILINE) for kind in ("spill", "private memory"))
    return 128 * 8 // width, *(int(size[1]) // width if size else 0 for size in sizes)


def _simd_width(path):
    return int(re.search(r"_simd(\d+)_", path.name)[1])


def _amd(architecture, options, folder):
    (libraries,) = Path("/usr/lib").glob("*/amdgcn/bitcode")
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}", f"--rocm-device-lib-path={libraries}"]
    assembly = _run([*_CLANG, *options, *target, "kernel.cl", "-o", "-"], folder)
    fields = ("vgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
    registers, spilled, stack = (_largest(rf"\.{field}: +(\d+)", assembly) for field in fields)
    return registers, 4 * spilled, max(stack - 4 * spilled, 0)


def _nvidia(architecture, options, folder):
    library = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", "/usr/lib/clc/nvptx64--nvidiacl.bc"]
    target = ["-target", "nvptx64-nvidia-nvcl", "-march=sm_80"]  # ptxas takes that for any later GPU
    _run([*_CLANG, *options, *target, *library, "kernel.cl", "-o", "kernel.ptx"], folder)
    report = _run([_PTXAS, "-v", f"-arch={architecture}", "kernel.ptx"], folder)
    registers, spilled, stack = (
        _largest(rf"(\d+) {unit}", report) for unit in ("registers", "bytes spill stores", "bytes stack frame")
    )
    return registers, spilled, max(stack - spilled, 0)


def _largest(pattern, text):
    return max(map(int, re.findall(pattern, text)))


def _run(command, folder=None, variables=None):
    finished = subprocess.run(command, cwd=folder, env=os.environ | (variables or {}), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout + finished.stderr
