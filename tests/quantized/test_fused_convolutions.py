"""Integer convolutions run in one kernel as float ones do, and give exactly what they give apart."""

from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest

import netconv
from netconv.kernels.core import launch
from netconv.kernels.core.target import DotInstructions
from netconv.runtime.targets import target_of
from tests.support.graphs import assert_close, convert, make_model, operators, run_onnxruntime, scheduled

SLOW = pytest.mark.slow
INPUTS, WIDE = 11, 37
# The layers of each block. E expands, D filters, P projects and adds the residual, and G gates.
BLOCKS = {"conv_inverted_int8": "EDP", "conv_expanded_int8": "ED", "conv_separable_int8": "DP", "conv_gated_int8": "GP"}


def block(layers, dtype=np.uint8, weight_zero=0, exact=True):
    """With `exact`, all scales are powers of two, so that even ties must go the reference's way."""
    random, weights = np.random.default_rng(0), {}
    channels = INPUTS if layers[0] == "E" else WIDE

    def scale(exponents):
        return np.asarray(2.0 ** -np.asarray(exponents) * (1 if exact else 1.03), np.float32)

    def quantized(x, n):
        weights.update({f"s{n}": scale(4), f"p{n}": np.array(np.iinfo(dtype).min + 99 + n, dtype)})
        return f"q{n} = QuantizeLinear({x}, s{n}, p{n}) d{n} = DequantizeLinear(q{n}, s{n}, p{n})"

    def conv(n, shape, options=""):
        weights[f"w{n}"] = random.integers(-128, 128, shape, np.int8)
        weights[f"z{n}"] = np.full(shape[0], weight_zero, np.int8)
        weights[f"u{n}"] = scale(random.integers(7, 10, shape[0]))
        weights[f"b{n}"] = np.float32(random.integers(-64, 64, shape[0]) / 64)
        return f"v{n} = DequantizeLinear<axis=0>(w{n}, u{n}, z{n}) t{n} = Conv{options}(d{n}, v{n}, b{n})"

    # The pool lays a residual out as a network would. Without one, the kernel gets the host's layout.
    first = "MaxPool<kernel_shape=[1,2], pads=[0,0,0,1]>" if "P" in layers else "Identity"
    body = f"a = {first}(x) {quantized('a', 0)}"
    for n, layer in enumerate(layers):
        weights[f"f{n}"] = scale(random.integers(0, 2, (WIDE, 1, 1)))
        body += " " + {
            "E": lambda n: f"{conv(n, (WIDE, INPUTS, 1, 1))} r{n} = Mul(t{n}, f{n})",
            "D": lambda n: f"{conv(n, (WIDE, 1, 3, 3), f'<group={WIDE}, pads=[1,1,1,1]>')} r{n} = Relu(t{n})",
            "P": lambda n: f"{conv(n, (channels, WIDE, 1, 1))} r{n} = Add(t{n}, d0)",
            "G": lambda n: f"g = GlobalMaxPool(d0) t{n} = Mul(d0, g) r{n} = Mul(t{n}, f{n})",
        }[layer](n)
        body += " " + quantized(f"r{n}", n + 1)
    body += f" y = Identity(d{len(layers)})"
    feeds = {"x": 3 * random.standard_normal((2, channels, 9, 10), np.float32)}
    return make_model(f"(float[2,{channels},9,10] x) => (y)", body, **weights), feeds


def cases():
    for kernel in BLOCKS:
        yield kernel, np.uint8, 0, None
        for form in ((np.int8, 0, "shorts"), (np.uint8, 0, "bytes"), (np.uint8, -9, None)):
            is_quick = (kernel, form[2]) == ("conv_inverted_int8", "shorts")
            yield pytest.param(kernel, *form, marks=() if is_quick else SLOW)


@pytest.mark.parametrize(("kernel", "dtype", "weight_zero", "plain"), list(cases()))
def test_the_values_are_exact(kernel, dtype, weight_zero, plain, device):
    source, feeds = block(BLOCKS[kernel], dtype, weight_zero)
    target = target_of(device, "cpu")
    if plain:  # each layout of lanes, on any processor and with the narrowest vectors
        instructions = DotInstructions("bytes" if plain == "bytes" else None)
        target = replace(target, lanes=4, find_dot_instructions=lambda *_: instructions)
    options = {"device": device.index, "kernel_family": "cpu", "kernels": {"t0": kernel}}
    with mock.patch("netconv.runtime.engine.target_of", return_value=target):
        ours = netconv.Session(convert(source), **options).run(feeds)["y"]
    expected = run_onnxruntime(source, feeds)["y"]
    assert len(np.unique(expected)) > 50
    np.testing.assert_array_equal(ours, expected)


def test_a_block_is_one_group_with_switches():
    source, feeds = block("EDP")

    def launched(model, **options):
        layers = scheduled(model, feeds, **options).values()
        return [layer.kernel.partition(":")[0] for layer in layers if "conv" in layer.kernel]

    whole = convert(source)
    assert [group.count("Conv") for group in operators(whole) if "Conv" in group] == [3]
    assert launched(whole, kernel_family="cpu") == ["conv_inverted_int8"]
    apart = convert(source, disable_pass=["fuse-expansion=t1"])
    assert launched(apart, kernel_family="cpu") == ["conv_pointwise_int8", "conv_separable_int8"]
    in_floats = launched(convert(source, disable_pass=["fuse-dequantize=t2"]), kernel_family="cpu")
    assert in_floats == ["conv_expanded_int8", "elementwise + conv_pointwise"]
    assert [kernel.endswith("_int8") for kernel in launched(whole, kernel_family="gpu")] == [True] * 3


@pytest.mark.parametrize("switch", ["fuse-dequantize", pytest.param("split-dequantize", marks=SLOW)])
def test_a_group_holds_without_a_pass_that_prepares_it(switch):
    source, feeds = block("EDP")
    ours = netconv.Session(convert(source, disable_pass=[switch])).run(feeds)["y"]
    assert_close(ours, run_onnxruntime(source, feeds)["y"])


def test_validation_compares_the_layers_apart_and_then_the_fused_kernel(cli, tmp_path, monkeypatch):
    onnx.save(block("EDP", exact=False)[0], path := tmp_path / "m.onnx")
    command = ["validate", path, "--kernel-family", "cpu", "--kernel", "t0=conv_inverted_int8", "--json"]
    layers = {layer["name"]: layer for layer in cli(*command, "--per-layer").json["layers"]}
    assert all(layers[name]["isolated"]["passed"] for name in ("t0", "t1", "t2"))

    def render(template, *arguments, **context):
        return correct(template, *arguments, **context).replace("+ RING_ZERO", "+ RING_ZERO + 1")

    correct = launch.render
    monkeypatch.setattr(launch, "render", render)
    diagnosis = cli(*command, status=1).json["diagnosis"]
    assert diagnosis["kernel"].startswith("conv_inverted_int8")
