"""Every integer kernel against sums in int64, with values of the whole range."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import netconv
from netconv.ir.copying import copy_model
from netconv.kernels.core.target import DotInstructions, Target
from netconv.runtime import dot_instructions
from netconv.runtime.compiler.selection import candidates
from netconv.runtime.targets import target_of
from tests.support.graphs import convert, make_model, scheduled

# The input's and the weights' shapes, the options, and the kernel that must be among those offered.
CONVOLUTIONS = {
    "deep": ((2, 258, 6, 7), (19, 258, 3, 3), {"pads": [1, 0, 2, 1]}, "conv_winograd_int8"),
    "first layer": ((1, 3, 9, 37), (17, 3, 5, 5), {"pads": [2] * 4, "strides": [2, 2]}, "conv_stem_int8"),
    "pointwise": ((1, 1203, 3, 5), (67, 1203, 1, 1), {}, "conv_pointwise_int8"),
    "depthwise": ((2, 35, 9, 8), (35, 1, 3, 3), {"pads": [1] * 4, "group": 35}, "conv_depthwise_int8"),
    "grouped": ((1, 15, 6, 5), (21, 5, 2, 3), {"pads": [1] * 4, "group": 3, "dilations": [2, 1]}, "conv_direct_int8"),
    "narrow groups": ((1, 32, 6, 5), (32, 4, 3, 3), {"pads": [1] * 4, "group": 8}, "conv_winograd_int8"),
}
GPU_CONVOLUTIONS = {"conv_local_int8", "conv_registers_int8", "conv_local_widened_int8", "conv_registers_widened_int8"}
SLOW = pytest.mark.slow


def codes(shape, dtype, seed=0):
    """The first item holds the extremes, at which a shortcut would saturate."""
    limits = np.iinfo(dtype)
    values = np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape, dtype)
    values[0, : max(1, shape[1] // 2)] = limits.max
    return values


def integer_model(op, x, w, x_zero, w_zero, **options):
    listed = ", ".join(f"{name}={value}" for name, value in options.items())
    signature = f"({x.dtype}{list(x.shape)} x) => (int32[] y)"
    body = f"y = {op}{f'<{listed}>' * bool(listed)}(x, w, p, q)"
    return convert(make_model(signature, body, w=w, p=np.array(x_zero, x.dtype), q=np.array(w_zero, w.dtype)))


def convolved(x, w, pads=(0,) * 4, strides=1, dilations=1, group=1):
    padded = torch.nn.functional.pad(torch.tensor(x), (pads[1], pads[3], pads[0], pads[2]))
    return torch.conv2d(padded.double(), torch.tensor(w).double(), None, strides, 0, dilations, group).long().numpy()


def check_each_kernel(model, x, expected, device, family, in_bytes=False):
    """The best tile of each variant, each size of Winograd's patch, and a split depth. Returns the variants' names."""

    def session(**options):
        target = target_of(device, family)
        if in_bytes and not target.dot_instructions.of_bytes:  # the layout of a processor with VNNI, in plain code
            target = replace(target, find_dot_instructions=lambda *_: DotInstructions("bytes"))
        with mock.patch("netconv.runtime.engine.target_of", return_value=target):
            return netconv.Session(copy_model(model), device=device.index, kernel_family=family, **options), target

    (task,) = scheduled(model, {"x": x}, device=device.index, kernel_family=family)["y"].tasks
    best = {}
    for each in candidates(task.problem, session()[1]):
        form = each.tile[0] if "winograd" in each.name else family == "gpu" and each.tile[2:] > (1,)
        best.setdefault((each.variant.name, form), each.name)
    for kernel in best.values():
        np.testing.assert_array_equal(session(kernels={"y": kernel})[0].run({"x": x})["y"], expected, kernel)
    return {name for name, _ in best}


def convolution_cases():
    """The quick tests have every convolution in the usual form, and one of them in each other form."""
    usual = ("cpu", False, np.uint8)
    others = ("cpu", False, np.int8), ("cpu", True, np.uint8), ("cpu", True, np.int8), ("gpu", False, np.int8)
    for form, name in itertools.product((*others, usual), CONVOLUTIONS):
        yield pytest.param(name, *form, marks=() if form == usual or name == "grouped" else SLOW)


@pytest.mark.parametrize(("name", "family", "in_bytes", "dtype"), list(convolution_cases()))
def test_convolutions(name, family, in_bytes, dtype, device):
    shape, filters, options, fast = CONVOLUTIONS[name]
    x, w = codes(shape, dtype), codes(filters, np.int8, 1)
    w[0] = np.where(np.arange(w[0].size).reshape(w[0].shape) < 600, w[0], 0)  # leaves Winograd's method its room
    expected = convolved(x.astype(int) - 7, w.astype(int), **options)
    offered = check_each_kernel(
        integer_model("ConvInteger", x, w, 7, 0, **options), x, expected, device, family, in_bytes
    )
    assert offered >= ({fast} if family == "cpu" else GPU_CONVOLUTIONS)


@pytest.mark.parametrize(
    ("family", "in_bytes", "types", "w_zero", "rows"),
    [
        ("cpu", True, (np.int8, np.int8), 0, 9),
        ("cpu", False, (np.uint8, np.uint8), np.arange(70) + 90, 1),
        ("gpu", False, (np.uint8, np.uint8), 128, 9),
        pytest.param("gpu", False, (np.int8, np.int8), -20, 2, marks=SLOW),
    ],
)
def test_deep_products(family, in_bytes, types, w_zero, rows, device):
    x, w = codes((rows, 8195), types[0]), codes((70, 8195), types[1], 1).T.copy()
    expected = (x.astype(np.int64) - 3) @ (w.astype(np.int64) - w_zero)
    assert abs(expected).max() > 2**24
    model = integer_model("MatMulInteger", x, w, 3, w_zero)
    assert len(check_each_kernel(model, x, expected, device, family, in_bytes)) > 1


def test_winograd_s_method_stands_back_where_it_would_overflow():
    x, w = np.full((1, 256, 8, 8), 255, np.uint8), np.full((16, 256, 3, 3), -128, np.int8)
    model = integer_model("ConvInteger", x, w, 0, 0)
    (task,) = scheduled(model, {"x": x}, kernel_family="cpu")["y"].tasks
    assert {each.tile[0] for each in candidates(task.problem, Target("cpu", 16, 2)) if "winograd" in each.name} == {2}
    assert (netconv.Session(model).run({"x": x})["y"] == 255 * -128 * 9 * 256).all()


def test_a_form_that_ends_the_child_is_passed_over(device, monkeypatch):
    lanes = target_of(device, "cpu").lanes
    assert not dot_instructions._is_correct_in_child(device, "cpu", lanes, "no_such_instruction:intrinsic")
    assert dot_instructions.is_correct(device, Target("cpu", lanes, 1), "shorts")
    monkeypatch.setattr(dot_instructions, "_OF_BYTES", ())  # now the host expects other sums
    assert not dot_instructions.is_correct(device, Target("cpu", lanes, 1), "bytes")


@pytest.mark.parametrize("in_kernels", [False, pytest.param(True, marks=SLOW)])
def test_the_dot_product_extension(in_kernels, device, monkeypatch):
    if "cl_khr_integer_dot_product" not in device.handle.extensions:
        pytest.skip("this driver lacks the extension")
    assert dot_instructions.is_correct(device, Target("gpu", 4, 1), "dot_4x8")
    if in_kernels:
        monkeypatch.setattr("netconv.runtime.targets._finder", lambda device: lambda *_: DotInstructions("dot_4x8"))
        x, w = codes((2, 20, 9, 9), np.uint8), codes((70, 20, 3, 3), np.int8, 1)
        model, expected = integer_model("ConvInteger", x, w, 7, 0), convolved(x.astype(int) - 7, w.astype(int))
        assert check_each_kernel(model, x, expected, device, "gpu") >= {"conv_local_int8", "conv_registers_int8"}
        assert any("dot_4x8packed" in source and "product_local" in source for source in device.programs._programs)


def test_what_was_found_is_kept_unless_no_child_answered(cpu_device, tmp_path, monkeypatch):
    device = cpu_device
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dot_instructions, "child_calling", lambda *_: {"args": ["false"]})
    assert dot_instructions.find_dot_instructions(device, "cpu", 4) == DotInstructions()
    monkeypatch.setattr(dot_instructions, "_tried", lambda *_: DotInstructions("found"))
    assert dot_instructions.find_dot_instructions(device, "cpu", 4) == DotInstructions("found")
    monkeypatch.setattr(dot_instructions, "_tried", None)
    assert dot_instructions.find_dot_instructions(device, "cpu", 4) == DotInstructions("found")
