from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from netconv.ir.windows import Window
from netconv.kernels.core.formula import RESULT, Output, term
from netconv.kernels.core.fused_convs import FusedConvs
from netconv.kernels.core.problems import Conv, Pool
from netconv.kernels.core.view import View
from netconv.runtime.compiler.selection import candidates
from netconv.runtime.targets import target_of
from tests.support.gpus import LARGE_GPU
from tests.support.kernels import Bench


@dataclass
class Case:
    fast: str
    inputs: int
    outputs: int
    image: tuple = (1, 9, 11)
    size: tuple = (1, 3, 3)
    strides: tuple = (1, 1, 1)
    dilations: tuple = (1, 1, 1)
    before: tuple = (0, 1, 1)
    after: tuple = (0, 1, 1)
    groups: int = 1
    batch: int = 3
    order: tuple | None = None


NO_PADDING = {"before": (0, 0, 0), "after": (0, 0, 0)}
CASES = {
    "dense": Case("conv_direct", 19, 67),
    "first layer": Case("conv_stem", 3, 17, size=(1, 7, 5), strides=(1, 2, 3), order=(0, 4, 1, 2, 3)),
    "dilated, uneven padding": Case("conv_direct", 9, 5, dilations=(1, 2, 3), before=(0, 3, 0), after=(0, 0, 5)),
    "image smaller than the filter": Case("conv_direct", 19, 67, image=(1, 1, 2), batch=1),
    "5x5": Case("conv_winograd", 21, 19, size=(1, 5, 5), before=(0, 2, 0), after=(0, 1, 3)),
    "3x3 at stride 2": Case("conv_winograd", 11, 19, strides=(1, 2, 2), before=(0, 0, 1)),
    "11x11 at stride 4": Case("conv_winograd_strided", 3, 9, (1, 23, 30), (1, 11, 11), (1, 4, 4), before=(0, 2, 5)),
    "7x7 at stride 2": Case("conv_winograd_strided", 3, 9, size=(1, 7, 7), strides=(1, 2, 2), after=(0, 3, 2)),
    "narrow groups": Case("conv_winograd", 32, 32, groups=8),
    "grouped": Case("conv_direct", 15, 21, groups=3),
    "channel multiplier": Case("conv_direct", 5, 10, groups=5),
    "volume": Case("conv_direct", 5, 19, image=(5, 4, 7), size=(3, 2, 3), strides=(2, 1, 1), before=(1, 0, 1)),
    "pointwise": Case("conv_pointwise", 37, 181, size=(1, 1, 1), **NO_PADDING),
    "strided 1x1": Case("conv_direct", 13, 1, size=(1, 1, 1), strides=(1, 2, 2), **NO_PADDING),
    "depthwise": Case("conv_depthwise", 35, 35, groups=35),
    "depthwise, stride 2": Case("conv_depthwise", 7, 7, size=(1, 5, 5), strides=(1, 2, 2), after=(0, 2, 3), groups=7),
}


def build(case, after=None, **layout):
    """Builds a convolution with a bias, a residual and a ReLU.

    `after` is this function's result for the layer before.
    """
    bench = after[0] if after else Bench(**layout)
    x = after[2] if after else bench.normal(case.batch, *case.image, case.inputs)
    w = bench.normal(case.outputs, *case.size, case.inputs // case.groups)
    pads = [pad for fused in reversed(list(zip(case.before, case.after, strict=True))) for pad in fused]
    padded = torch.nn.functional.pad(torch.tensor(x).double().movedim(-1, 1), pads)
    filters = torch.tensor(w).double().movedim(-1, 1)
    sums = torch.conv3d(padded, filters, None, case.strides, 0, case.dilations, case.groups).movedim(1, -1).numpy()
    bias, residual = bench.normal(case.outputs), bench.normal(*sums.shape)
    epilogue = term("fmax({0} + {1} - {2}, 0.0f)", RESULT, View.constant(bias), bench.input(residual))
    window = Window(case.size, case.strides, case.dilations, case.before, case.after)
    output = Output(bench.output(sums.shape)).of(epilogue)
    problem = Conv(
        output, after[1].output.view if after else bench.input(x, case.order), View.constant(w), window, case.groups
    )
    return bench, problem, np.maximum(sums + bias - residual, 0)


@pytest.mark.parametrize("name", CASES)
def test_every_variant(name, device):
    bench, problem, expected = build(CASES[name])
    assert bench.check(device, problem, expected, target_of(device, "cpu")) >= {CASES[name].fast, "conv_plain"}


# These cases are for the CPU's kernels. To a GPU's they are only further sizes.
FURTHER_SIZES = ("3x3 at stride 2", "11x11 at stride 4", "7x7 at stride 2", "narrow groups", "strided 1x1")


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow if n in FURTHER_SIZES else ()) for n in CASES])
def test_every_gpu_variant(name, device):
    case = CASES[name]
    bench, problem, expected = build(case, aligned=case.inputs % 2 == 0 or case.outputs % 7 == 0)
    wanted = {"conv_local", "conv_registers", *{case.fast} & {"conv_depthwise"}}
    wanted |= {"conv_winograd_gemm"} if name in ("dense", "5x5") else set()
    assert bench.check(device, problem, expected, LARGE_GPU) >= wanted


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["dense", "first layer", "pointwise", "depthwise"])
def test_half_storage(name, family, device):
    bench, problem, expected = build(CASES[name], dtype=np.float16, aligned=name != "pointwise")
    assert len(bench.check(device, problem, expected, LARGE_GPU if family == "gpu" else target_of(device, "cpu"))) > 1


@pytest.mark.parametrize("lanes", [4, 8])
@pytest.mark.parametrize("name", ["dense", "first layer", "pointwise", "depthwise"])
def test_narrower_vectors(name, lanes, device):
    bench, problem, expected = build(CASES[name])
    target = replace(target_of(device, "cpu"), lanes=lanes)
    bench.check_launches(
        device, candidates(problem, target)[0].launches(problem, target), problem.output.view, expected
    )


@pytest.mark.parametrize("kernel", ["conv_winograd:5x3x2", "conv_winograd:4x3x2", "conv_winograd:2x4x1"])
def test_winograd_over_several_chunks_and_blocks(kernel, device):
    bench, problem, expected = build(Case("conv_winograd", 37, 75, image=(1, 21, 18)))
    target = replace(target_of(device, "cpu"), cores=5)
    (candidate,) = (each for each in candidates(problem, target) if each.name == kernel)
    bench.check_launches(device, candidate.launches(problem, target), problem.output.view, expected)


@pytest.mark.parametrize("kind", ["max", "average"])
def test_convolution_and_pool_as_one(kind, device):
    bench, conv, features = build(CASES["dense"])
    windows = features[:, :, :8, :10].reshape(3, 1, 4, 2, 5, 2, -1)
    expected = (np.max if kind == "max" else np.mean)(windows, axis=(3, 5))
    window = Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)).with_rank(3)
    fused = FusedConvs.of(conv, Pool(Output(bench.output(expected.shape)), conv.output.view, window, kind))
    assert bench.check(device, fused, expected, target_of(device, "cpu")) == {"conv_winograd_pool"}


@pytest.mark.parametrize("name", ["depthwise", "depthwise, stride 2"])
def test_depthwise_and_pointwise_as_one(name, device):
    first = build(replace(CASES[name], image=(1, 31, 13)))
    bench, second, expected = build(replace(CASES["pointwise"], inputs=CASES[name].outputs), after=first)
    assert bench.check(device, FusedConvs.of(first[1], second), expected, target_of(device, "cpu")) == {
        "conv_separable"
    }


@pytest.mark.parametrize("projects", [True, False])
@pytest.mark.parametrize(
    ("filtering", "image", "cores"),
    [
        ({}, (1, 31, 13), 2),
        ({"size": (1, 5, 5), "strides": (1, 2, 2), "after": (0, 2, 3)}, (1, 6, 9), 5),
        ({"strides": (1, 4, 1), "dilations": (1, 1, 2), "before": (0, 4, 0)}, (1, 67, 29), 2),
    ],
)
def test_an_inverted_residual_as_one(filtering, image, cores, projects, device):
    wide = CASES["depthwise"].inputs
    chain = [build(replace(CASES["pointwise"], inputs=7, outputs=wide, image=image))]
    chain.append(build(replace(CASES["depthwise"], **filtering), after=chain[-1]))
    if projects:
        chain.append(build(replace(CASES["pointwise"], inputs=wide, outputs=19), after=chain[-1]))
    bench, _, expected = chain[-1]
    target = replace(target_of(device, "cpu"), cores=cores)
    names = bench.check(device, FusedConvs.of(*(conv for _, conv, _ in chain)), expected, target)
    assert names == {"conv_inverted" if projects else "conv_expanded"}


@pytest.mark.parametrize(("group", "channels", "lanes"), [(2, 22, 16), (8, 40, 16), (4, 12, 8)])
def test_narrow_groups_take_turns_in_the_depthwise_kernel(group, channels, lanes, device):
    case = Case("conv_depthwise", channels, channels, (1, 5, 17), strides=(1, 1, 2), groups=channels // group)
    bench, problem, expected = build(case)
    target = replace(target_of(device, "cpu"), lanes=lanes)
    best = next(each for each in candidates(problem, target) if each.is_named(case.fast))
    bench.check_launches(device, best.launches(problem, target), problem.output.view, expected)


def random_block(random):
    """Up to three layers around a depthwise one, as the arguments of `build`."""

    def axes(low, high, depth):
        return depth, *map(int, random.integers(low, high + 1, 2))

    wide, image = int(random.integers(2, 100)), (1, int(random.integers(9, 40)), int(random.integers(9, 33)))
    window = {"size": axes(1, 5, 1), "strides": axes(1, 3, 1), "dilations": axes(1, 2, 1)}
    window |= {"before": axes(0, 3, 0), "after": axes(0, 3, 0)}
    pointwise = replace(CASES["pointwise"], image=image, batch=int(random.integers(1, 4)))
    layers = [
        replace(pointwise, inputs=int(random.integers(1, 30)), outputs=wide),
        Case("conv_depthwise", wide, wide, image, groups=wide, batch=pointwise.batch, **window),
        replace(pointwise, inputs=wide, outputs=int(random.integers(1, 90))),
    ]
    return layers[random.integers(2) : random.integers(2, 4)]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 120))])
def test_random_depthwise_blocks_with_random_tiles(seed, device):
    random, chain = np.random.default_rng(seed), []
    for case in random_block(random):
        chain.append(build(case, after=chain[-1] if chain else None))
    bench, last, expected = chain[-1]
    problem = FusedConvs.of(*(conv for _, conv, _ in chain)) if len(chain) > 1 else last
    target = replace(target_of(device, "cpu"), cores=int(random.integers(1, 7)), lanes=int(random.choice([4, 8, 16])))
    usable = [each for each in candidates(problem, target) if each.variant.name not in ("conv_plain", "conv_direct")]
    chosen = usable[random.integers(len(usable))]
    bench.check_launches(device, chosen.launches(problem, target), problem.output.view, expected)


def test_computed_weights_are_packed_on_the_device(device):
    bench, problem, expected = build(CASES["grouped"])
    problem = replace(problem, w=bench.input(problem.w.values()))
    assert bench.check(device, problem, expected) == {"conv_direct", "conv_plain"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "pointwise", "depthwise"])
@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_every_tile(name, family, device):
    bench, problem, expected = build(CASES[name], aligned=name == "dense")
    target = LARGE_GPU if family == "gpu" else target_of(device, "cpu")
    for candidate in candidates(problem, target):
        bench.check_launches(device, candidate.launches(problem, target), problem.output.view, expected)
