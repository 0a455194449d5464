"""The default launches for GPUs that are not at hand. Nothing is built or run."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest

import netconv
from netconv.analysis.binding import Binder
from netconv.kernels.core.problems import Conv, MatMul
from netconv.kernels.core.target import DotInstructions, target_for
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.schedule import make_schedule
from netconv.runtime.compiler.selection import KernelSelector
from tests.support.gpus import GPUS
from tests.support.graphs import convert, make_model
from tests.support.public_models import model_path

NETWORKS = ["alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2", "vovnet", "minilm"]
QUICK = ("resnet18", "mobilenet_v2", "minilm")


@functools.lru_cache(1)
def converted(name):
    return netconv.convert(model_path(name))


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in NETWORKS])
def test_every_launch_respects_the_limits_and_fills_the_device(name):
    model = converted(name)
    for batch in (1, 16):
        shape = (batch, 128) if name == "minilm" else (batch, 3, 224, 224)
        binding = Binder(model, LOWERINGS).bind({tensor.name: shape for tensor in model.graph.inputs})
        for gpu, description in GPUS.items():
            target = replace(target_for(description, "gpu"), sizes_vary=name == "minilm")
            for task in make_schedule(model, binding, KernelSelector(target)).tasks:
                check(
                    task, description, target, f"{gpu}, batch {batch}: {task.layer.name} {task.choice.candidate.name}"
                )


def test_resnet50_takes_few_launches_on_an_h100():
    model = converted("resnet50")
    binding = Binder(model, LOWERINGS).bind({"x": (1, 3, 224, 224)})
    tasks = make_schedule(model, binding, KernelSelector(target_for(GPUS["NVIDIA H100"], "gpu"))).tasks
    assert sum(len(task.launches) for task in tasks) <= 80


def test_a_radeon_gets_the_same_kernels_from_either_driver():
    model = converted("resnet18")
    binding = Binder(model, LOWERINGS).bind({"x": (1, 3, 224, 224)})

    def kernels(gpu):
        tasks = make_schedule(model, binding, KernelSelector(target_for(GPUS[gpu], "gpu"))).tasks
        return [launch.name for task in tasks for launch in task.launches]

    assert "product_local" in (on_rusticl := kernels("AMD RX 580 on Rusticl"))
    assert on_rusticl == kernels("AMD RX 580")


@pytest.mark.parametrize(
    ("vendor", "is_cpu", "is_preferred"),
    [("NVIDIA", False, True), ("Intel", False, False), ("Arm", False, False), ("AMD", True, False)],
)
def test_the_vendor_decides_where_local_memory_is_reported_as_global(vendor, is_cpu, is_preferred):
    description = replace(GPUS["AMD RX 580 on Rusticl"], vendor=vendor, is_cpu=is_cpu)
    assert target_for(description, "gpu").prefers_local_memory == is_preferred


@pytest.mark.parametrize(
    ("instruction", "suffix"), [("bytes", "registers_widened_int8"), ("dot_4x8", "registers_int8")]
)
def test_integers_are_multiplied_as_floats_only_without_dot_products(instruction, suffix):
    w = np.ones((64, 64, 3, 3), np.int8)
    model = convert(make_model("(uint8[1,64,56,56] x) => (int32[] y)", "y = ConvInteger(x, w)", w=w))
    target = target_for(GPUS["Intel HD 630"], "gpu")
    target = replace(target, find_dot_instructions=lambda *_: DotInstructions(instruction))
    tasks = make_schedule(model, Binder(model, LOWERINGS).bind({"x": (1, 64, 56, 56)}), KernelSelector(target)).tasks
    (task,) = (task for task in tasks if isinstance(task.problem, Conv))
    assert task.choice.candidate.variant.name == f"conv_{suffix}"


def check(task, description, target, where):
    assert not task.choice.candidate.variant.is_fallback, where
    for launch in task.launches:
        items = math.prod(launch.local_size)
        assert items <= description.max_work_group_size, where
        assert items % description.work_group_multiple == 0, where
        assert all(map(int.__le__, launch.local_size, description.max_work_item_sizes)), where
        assert not any(map(int.__mod__, launch.global_size, launch.local_size)), where
        assert sum(4 if isinstance(each, int) else 12 for each in launch.arguments) <= 1024, where
        views = [each for each in launch.arguments if not isinstance(each, int)]
        assert max(view.storage.nbytes for view in views) <= max(description.largest_buffer, weights(task)), where
        if math.prod(launch.extents) >= 4 * items:
            assert math.prod(launch.extents) >= 0.7 * math.prod(launch.global_size), where
    if isinstance(task.problem, Conv | MatMul) and multiply_adds(task.problem) >= 1000 * target.busy_items:
        groups = max(math.prod(each.global_size) // math.prod(each.local_size) for each in task.launches)
        assert groups >= description.compute_units / 3, where
        uses_local_memory = any(launch.name == "product_local" for launch in task.launches)
        assert target.prefers_local_memory or not uses_local_memory, where


def weights(task):
    return task.problem.b.size * 4 if isinstance(task.problem, MatMul) else 0


def multiply_adds(problem):
    depth = problem.a.shape[-1] if isinstance(problem, MatMul) else math.prod(problem.w.shape[1:])
    return problem.output.view.size * depth
