"""The GPU family's weight gradients, transposed products and tensor-core products, with each size of block."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from netconv.ir.windows import Window
from netconv.kernels.core.formula import RESULT, Output, term
from netconv.kernels.core.problems import Conv, MatMul, WeightGradient
from netconv.kernels.core.view import View
from netconv.runtime.compiler.selection import candidates
from netconv.runtime.device.devices import find_device
from tests.support import reach
from tests.support.gpus import LARGE_GPU
from tests.support.kernels import Bench

EVERY_BLOCK = pytest.mark.parametrize("every_block", [False, pytest.param(True, marks=pytest.mark.slow)])


def check_blocks(bench, problem, expected, variant, every_block, tolerance=1e-5):
    """Checks the best tile without split-K and with it, for the variant as a whole or for each of its blocks."""
    best = {}
    for each in candidates(problem, LARGE_GPU):
        if each.variant.name == variant:
            best.setdefault((every_block and each.tile[:-1], each.tile[-1] > 1), each)
    assert best
    for each in best.values():
        launches = each.launches(problem, LARGE_GPU)
        bench.check_launches(find_device(), launches, problem.output.view, expected, tolerance)
    reach.note(reach.VARIANT, variant)


def convolved(x, w, window, groups):
    pads = [pad for pair in reversed(list(zip(window.pads_before, window.pads_after, strict=True))) for pad in pair]
    padded = torch.nn.functional.pad(x.movedim(-1, 1), pads)
    return torch.conv3d(padded, w.movedim(-1, 1), None, window.strides, 0, window.dilations, groups).movedim(1, -1)


def weight_gradient(image, inputs, outputs, window, groups, aligned):
    """A gradient with the update of SGD fused to it."""
    bench = Bench(aligned=aligned)
    x, old = bench.normal(*image, inputs * groups), bench.normal(*window.size, inputs, outputs * groups)
    w = torch.tensor(old, dtype=torch.float64, requires_grad=True)
    y = convolved(torch.tensor(x).double(), w.movedim(-1, 0), window, groups)
    dy = bench.normal(*y.shape)
    y.backward(torch.tensor(dy).double())
    output = Output(bench.output(old.shape)).of(term("{0} - 0.5f * {1}", bench.input(old), RESULT))
    return bench, WeightGradient(output, bench.input(x), bench.input(dy), window, groups), old - 0.5 * w.grad.numpy()


@EVERY_BLOCK
def test_a_weight_gradient_over_many_pixels(every_block):
    window = Window((1, 3, 3), (1, 2, 1), (1, 1, 1), (0, 1, 0), (0, 1, 2))
    built = weight_gradient((3, 1, 37, 41), 18, 35, window, 1, aligned=True)
    check_blocks(*built, "weight_gradient_local", every_block)


def triples(*choices):
    return st.tuples(*[st.sampled_from(choices)] * 3)


@st.composite
def gradients(draw):
    size, strides, dilations = draw(triples(1, 1, 2, 3)), draw(triples(1, 1, 2)), draw(triples(1, 1, 2))
    window = Window(size, strides, dilations, draw(triples(0, 0, 1)), draw(triples(0, 0, 2)))
    image = (draw(st.integers(1, 3)), *(window.span(axis, draw(st.integers(1, 6))) for axis in range(3)))
    channels = st.sampled_from([1, 3, 4, 8, 21, 40])
    return image, draw(channels), draw(channels), window, draw(st.integers(1, 3)), draw(st.booleans())


@pytest.mark.parametrize("examples", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_random_weight_gradients(examples):
    @settings(max_examples=examples)
    @given(gradients())
    def check(case):
        check_blocks(*weight_gradient(*case), "weight_gradient_local", every_block=False)

    check()


@EVERY_BLOCK
def test_a_product_whose_first_factor_is_transposed(every_block):
    bench = Bench()
    a, b = bench.normal(1, 2, 45, 133), bench.normal(1, 2, 133, 37)
    problem = MatMul(Output(bench.output((1, 2, 45, 37))), bench.input(a, (0, 1, 3, 2)), bench.input(b))
    check_blocks(bench, problem, a.astype(float) @ b, "gemm_local", every_block)


@EVERY_BLOCK
@pytest.mark.parametrize("groups", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_convolution_on_tensor_cores(groups, every_block):
    """Other drivers than NVIDIA's run the kernel's plain form."""
    bench, window = Bench(np.float16), Window((1, 3, 2), (1, 1, 2), (1, 2, 1), (0, 2, 1), (0, 1, 0))
    x, w = bench.normal(3, 1, 9, 13, 24 * groups), bench.normal(141 * groups, 1, 3, 2, 24)
    expected = convolved(torch.tensor(x).double(), torch.tensor(w).double(), window, groups).numpy()
    problem = Conv(Output(bench.output(expected.shape)), View.constant(x), View.constant(w), window, groups)
    check_blocks(bench, problem, expected, "conv_tensor", every_block)


@EVERY_BLOCK
def test_a_product_on_tensor_cores(every_block):
    bench = Bench(np.float16)
    a, b = bench.normal(1, 2, 133, 200), bench.normal(1, 2, 200, 37)
    problem = MatMul(Output(bench.output((1, 2, 133, 37))), View.constant(a), View.constant(b))
    check_blocks(bench, problem, a.astype(float) @ b, "gemm_tensor", every_block)


def test_tensor_cores_refuse_inputs_that_are_not_aligned():
    b = View.constant(np.ones((1, 1, 16, 8), np.float16))

    def offered(a):
        problem = MatMul(Output(View.empty((1, 1, 5, 8))), a, b)
        return "gemm_tensor" in {each.variant.name for each in candidates(problem, LARGE_GPU)}

    wide = View.empty((1, 1, 5, 32), b.dtype)
    assert offered(wide.slice(-1, 8, 16))
    assert not offered(wide.slice(-1, 4, 16))
    assert not offered(wide.slice(-1, 0, 16, 2))
    assert not offered(View.empty((1, 1, 5, 16)))
