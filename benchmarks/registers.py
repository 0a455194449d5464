"""Compiles the GPU family's kernels for sm_90, and fails if any spills registers or has a stack frame.

python -m benchmarks.registers     # needs Debian's clang-15 and libclc-15, and CUDA's ptxas
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import netconv
from benchmarks.gpu_kit import FIVE
from netconv.analysis.binding import Binder
from netconv.base.errors import DeviceError
from netconv.cli.output import print_markdown
from netconv.kernels.core.target import target_for
from netconv.runtime import on_demand
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.precision import half_tensors
from netconv.runtime.compiler.schedule import make_schedule
from netconv.runtime.compiler.selection import KernelSelector
from netconv.runtime.device.devices import find_device
from netconv.workflows.validation.device_check import CASES, check_kernels
from tests.support.gpus import GPUS
from tests.support.public_models import model_path

H100 = target_for(GPUS["NVIDIA H100"], "gpu")
CLANG = "clang-15 -x cl -cl-std=CL1.2 -cl-mad-enable -cl-fp32-correctly-rounded-divide-sqrt -w -O3"
CLANG += " -target nvptx64-nvidia-nvcl -march=sm_80 -S"
LIBCLC = "-Xclang -mlink-builtin-bitcode -Xclang /usr/lib/clc/nvptx64--nvidiacl.bc"


def default_sources():
    sources = {}
    for name in (*FIVE, "vovnet", "minilm"):
        model = netconv.convert(model_path(name))
        selector = KernelSelector(replace(H100, sizes_vary=name == "minilm"))
        for batch, half in ((1, ()), (16, ()), (16, half_tensors(model, ()))):
            shape = (batch, 128) if name == "minilm" else (batch, 3, 224, 224)
            binding = Binder(model, LOWERINGS).bind({tensor.name: shape for tensor in model.graph.inputs})
            tasks = make_schedule(model, binding, selector, half).tasks
            sources |= {launch.source: launch.name for task in tasks for launch in task.launches}
    return sources


def checked_sources():
    """Every variant, with what `netconv devices --check` runs. The kernels are only listed, and not built."""
    sources = {}

    def listing(schedule, device):
        sources.update({launch.source: launch.name for task in schedule.tasks for launch in task.launches})
        raise DeviceError("listed")

    device = find_device()
    vars(device).update(description=GPUS["NVIDIA H100"], has_float64=False)  # so each schedule is checked for it
    with mock.patch.object(on_demand, "check_float64", listing):
        for case in CASES:
            list(check_kernels(device, case, "gpu"))
    return sources


def resources(source):
    """Registers, and bytes of stack frame and spills."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text(source)
        subprocess.run([*CLANG.split(), *LIBCLC.split(), "k.cl", "-o", "k.ptx"], cwd=folder, check=True)
        command = ["ptxas", "-v", "-arch=sm_90", "k.ptx"]
        report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    return [max(map(int, re.findall(rf"(\d+) {unit}", report))) for unit in ("registers", "bytes stack", "bytes spill")]


def main():
    sources, by_template = default_sources() | checked_sources(), defaultdict(list)
    with ThreadPoolExecutor() as pool:
        for (source, template), used in zip(sources.items(), pool.map(resources, sources), strict=True):
            by_template[template + " (lean)" * ("K_TILE_VEC4S 2" in source)].append(used)
    rows = [[name, len(used), *map(max, zip(*used, strict=True))] for name, used in sorted(by_template.items())]
    print_markdown(["template", "programs>", "most registers>", "stack bytes>", "spilled bytes>"], rows)
    sys.exit(any(stack or spilled for *_, stack, spilled in rows))


if __name__ == "__main__":
    main()
