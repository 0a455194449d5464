"""Kernels that multiply in half stay accurate, and hand over to float32 arithmetic where they would not."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import netconv
from netconv.analysis.binding import Binder
from netconv.kernels.core.problems import Attention, Conv, MatMul
from netconv.kernels.core.target import target_for
from netconv.kernels.registry import VARIANTS
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.precision import half_tensors
from netconv.runtime.compiler.schedule import make_schedule
from netconv.runtime.compiler.selection import KernelSelector
from tests.support.gpus import GPUS, pose_as
from tests.support.graphs import assert_close, convert, make_model
from tests.support.public_models import model_path

RANDOM = np.random.default_rng(0)


def between_layers(shape, body, **weights):
    """The body computes y from a, which is a copy of the input that can be stored as half."""
    op, mixing = ("Conv", np.eye(shape[1])[..., None, None]) if len(shape) == 4 else ("MatMul", np.eye(shape[-1]))
    body = f"a = {op}(x, mixing) {body} z = Neg(y)"
    model = make_model(f"(float{list(shape)} x) => (z)", body, mixing=np.float32(mixing), **weights)
    return convert(model, disable_fusing=["a", "z"])


def open_session(model, device, **options):
    return netconv.Session(model, device=device.index, kernel_family="gpu", precision="fp16", **options)


def run(model, x, device, **options):
    session = open_session(model, device, **options)
    result = -session.run({"x": x})["z"]
    assert not session.widened
    return result


@pytest.mark.parametrize("kernel", ["conv_registers_half:4x8x1", "conv_local_half:64x32x1"])
def test_a_long_sum_of_positive_terms_keeps_its_digits(kernel, half_device):
    """One sum in half would stop growing at 2,048 times its terms."""
    x, w = RANDOM.random((1, 514, 5, 4), np.float32), RANDOM.random((11, 514, 3, 3), np.float32)
    model = between_layers(x.shape, "y = Conv<pads=[1,1,1,1]>(a, w)", w=w)
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), padding=1).float().numpy()
    assert_close(run(model, x, half_device, kernels={"y": kernel}), expected, 1e-3)


@pytest.mark.parametrize("kernel", ["gemm_registers_half", "gemm_local_half"])
def test_products_that_are_too_small_for_half_keep_their_digits(kernel, half_device):
    x, w = np.float32(RANDOM.normal(0, 2e-4, (9, 70))), np.float32(RANDOM.normal(0, 5e-4, (70, 13)))
    model = between_layers(x.shape, "p = MatMul(a, w) y = Mul(p, big)", w=w, big=np.float32([1e6] * 13))
    assert_close(run(model, x, half_device, kernels={"p": kernel}), 1e6 * (x @ w), 4e-3)


def cancelling_product():
    x = RANDOM.choice(np.float32([40000, 40032]), (256, 64))
    w = np.float32(np.tile([[1], [1], [-1], [-1]], (16, 64)))
    return between_layers(x.shape, "tested = MatMul(a, w) y = Relu(tested)", w=w), x, np.maximum(x @ w, 0)


def cancelling_convolution():
    x = RANDOM.choice(np.float32([40000, 40032]), (1, 64, 16, 16))
    w = np.float32(np.tile([1, 1, -1, -1], (64, 16)))
    model = between_layers(x.shape, "tested = Conv(a, w) y = Relu(tested)", w=w[..., None, None])
    return model, x, np.maximum(np.einsum("nchw,oc->nohw", x, w), 0)


def large_scores():
    x = np.float32(RANDOM.integers(-400, 400, (2, 24, 40)))
    k, v = np.float32(RANDOM.integers(-400, 400, (2, 40, 9))), RANDOM.random((2, 9, 8), np.float32)
    body = "tested = MatMul(a, k) s = Mul(tested, small) p = Softmax(s) y = MatMul(p, v)"
    model = between_layers(x.shape, body, k=k, v=v, small=np.float32(2**-20))
    return model, x, torch.tensor(x @ k * 2**-20).softmax(-1).numpy() @ v


OVERFLOWS = {"gemm": cancelling_product, "conv": cancelling_convolution, "attention": large_scores}


@pytest.mark.parametrize("kind", OVERFLOWS)
def test_a_run_whose_partial_sums_overflow_is_repeated_in_float32(kind, half_device, monkeypatch, caplog):
    model, x, expected = OVERFLOWS[kind]()
    pose_as("Intel HD 630", half_device, monkeypatch)
    assert_close(run(model, x, half_device), expected, 2e-3)
    assert "runs again" in caplog.text


@pytest.mark.parametrize("kernel", [variant.name for variant in VARIANTS if variant.multiplies_half])
def test_every_kernel_reports_an_overflow(kernel, half_device, caplog):
    model, x, expected = OVERFLOWS[kernel.partition("_")[0]]()
    result = -open_session(model, half_device, kernels={"tested": kernel}).run({"x": x})["z"]
    assert "the kernel that --kernel asks for" in caplog.text
    assert not np.allclose(result, expected, 0.1, 1)


def test_a_float16_input_is_not_summed_in_half(half_device):
    model = convert(make_model("(float16[64,64] x) => (y)", "y = MatMul(x, w)", w=np.ones((64, 64), np.float16)))
    session = netconv.Session(model, device=half_device.index, kernel_family="gpu", kernels={"y": "gemm_local_half"})
    with pytest.raises(netconv.NetconvError, match="cannot run 'gemm_local_half'"):
        session.run({"x": np.ones((64, 64), np.float16)})


@pytest.mark.parametrize("name", ["mobilenet_v2", "minilm"])
def test_only_half_precision_on_a_device_that_has_it_multiplies_in_half(name):
    model = netconv.convert(model_path(name))
    shape = (4, 128) if name == "minilm" else (4, 3, 224, 224)
    binding = Binder(model, LOWERINGS).bind({tensor.name: shape for tensor in model.graph.inputs})

    def share(description, half, suffix):
        """The share of the multiplications that variants with this suffix do."""
        tasks = make_schedule(model, binding, KernelSelector(target_for(description, "gpu")), half).tasks
        tasks = [task for task in tasks if isinstance(task.problem, Conv | MatMul | Attention)]
        own = [task for task in tasks if task.choice.candidate.variant.name.endswith(suffix)]
        return sum(task.problem.flops for task in own) / sum(task.problem.flops for task in tasks)

    half = half_tensors(model, ())
    for gpu, suffix in {"Intel HD 630": "_half", "Mali-G71": "_half", "NVIDIA A100": "_tensor"}.items():
        assert share(GPUS[gpu], half, suffix) > 0.8, gpu
        assert share(GPUS[gpu], (), suffix) == 0
        assert share(replace(GPUS[gpu], has_half_arithmetic=False, has_tensor_cores=False), half, suffix) == 0
