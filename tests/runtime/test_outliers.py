"""A NaN or a huge value reaches only the outputs whose windows and groups hold it."""

import numpy as np
import pytest
import torch

import netconv
from netconv.kernels.registry import VARIANTS
from netconv.runtime.compiler import selection
from tests.support.gpus import pose_as
from tests.support.graphs import convert, make_model, scheduled

MARKS = [1e9, -9999, 65535, np.finfo(np.float32).min, np.inf, np.nan]
# The kernel, the weights' shape, the stride and the number of groups.
CASES = {
    "3x3": ("conv_winograd", (24, 16, 3, 3), 1, 1),
    "5x5": ("conv_winograd", (24, 16, 5, 5), 1, 1),
    "narrow groups": ("conv_winograd", (16, 4, 3, 3), 1, 4),
    "narrow groups, direct": ("conv_direct", (16, 2, 3, 3), 1, 8),
    "strided": ("conv_winograd_strided", (16, 3, 7, 7), 2, 1),
    "pooled": ("conv_winograd_pool", (24, 16, 3, 3), 1, 1),
    "as products": ("conv_winograd_gemm", (24, 16, 3, 3), 1, 1),
    "in local memory": ("conv_winograd_local", (32, 16, 3, 3), 1, 1),
}


def layer(name):
    """The converted model, an ordinary input, and PyTorch's function in float64."""
    kernel, shape, stride, groups = CASES[name]
    random, pad, is_pooled = np.random.default_rng(0), shape[-1] // 2, kernel.endswith("pool")
    w = np.float32(random.normal(0, np.prod(shape[1:]) ** -0.5, shape))
    x = random.standard_normal((1, shape[1] * groups, 20, 20), np.float32)
    body = f"c = Conv<pads={[pad] * 4}, strides={[stride] * 2}, group={groups}>(x, w) "
    body += "y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c)" if is_pooled else "y = Identity(c)"

    def exact(x, w=w):
        y = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), None, stride, pad, 1, groups)
        return (torch.nn.functional.avg_pool2d(y, 2) if is_pooled else y).numpy()

    return convert(make_model(f"(float{list(x.shape)} x) => (y)", body, w=w)), x, exact


def prefer(kernel, monkeypatch):
    """As if it were the fastest. `--kernel` would keep it for every input."""

    def ranked(problem, target, estimated=selection.candidates):
        found = estimated(problem, target)
        own = [selection.Candidate(each.variant, each.tile, 0) for each in found if each.variant.name == kernel]
        return own + [each for each in found if each.variant.name != kernel]

    monkeypatch.setattr(selection, "candidates", ranked)


def test_every_kernel_that_mixes_has_a_case():
    mixing = {variant.name for variant in VARIANTS if variant.fails_on_outliers and not variant.name.endswith("int8")}
    mixing -= {variant.name for variant in VARIANTS if variant.multiplies_half}  # test_half_arithmetic.py has those
    assert mixing <= {kernel for kernel, *_ in CASES.values()}


@pytest.mark.parametrize("name", CASES)
def test_a_mark_spoils_only_its_own_windows(name, device, monkeypatch, caplog):
    (model, x, exact), kernel = layer(name), CASES[name][0]
    prefer(kernel, monkeypatch)
    options = {"device": device.index, "kernel_family": "cpu"}
    if kernel in ("conv_winograd_gemm", "conv_winograd_local"):
        pose_as("NVIDIA A100", device, monkeypatch)
        options["kernel_family"] = "gpu"
    assert scheduled(model, {"x": x}, **options)["c"].kernel.split(":")[0] == kernel
    session = netconv.Session(model, **options)
    for ordinary in (x, 255 * np.abs(x), 1e4 * x, np.maximum(50 * x, 0), 0 * x):
        np.testing.assert_allclose(session.run(ordinary)["y"], exact(ordinary), atol=1e-4 * np.abs(ordinary).max())
    assert not caplog.text
    for mark in MARKS:
        for place in [(0, 0, 5, 5), (0, -1, 8, 11), (0, 1, 0, 19), (0, slice(None), slice(6, 13), slice(9))]:
            marked = x.copy()
            marked[place] = np.nan
            is_apart = np.isfinite(exact(marked))
            marked[place] = mark
            y = session.run(marked)["y"]
            np.testing.assert_allclose(y[is_apart], exact(x)[is_apart], atol=2e-3, err_msg=f"{mark} at {place}")
            assert not np.isnan(mark) or np.isnan(y[~is_apart]).all()
    assert len(caplog.messages) == 1
    assert "'c'" in caplog.text


def test_a_kernel_that_was_asked_for_stays_with_a_notice(caplog):
    model, x, _ = layer("3x3")
    x[0, 0, 5, 5] = np.nan
    netconv.Session(model, kernel_family="cpu", kernels={"c": "conv_winograd"}).run(x)
    assert "the kernel that --kernel asks for" in caplog.text
