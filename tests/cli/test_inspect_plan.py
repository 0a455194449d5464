"""`inspect --plan` shows what the runtime has decided, and why."""

import numpy as np
import onnx
import pytest

from netconv.runtime.compiler import batch_slices
from netconv.runtime.device.devices import find_device
from netconv.runtime.targets import target_of
from tests.support.graphs import make_model

CONVOLUTIONS = make_model(
    "(float[N,8,12,12] x) => (y)",
    "a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) b = Conv<pads=[1,1,1,1]>(r, w) y = Sigmoid(b)",
    w=(8, 8, 3, 3),
)


@pytest.fixture
def inspect(cli, tmp_path):
    def run(model, *flags, **options):
        onnx.save(model, tmp_path / "m.onnx")
        return cli("inspect", tmp_path / "m.onnx", *flags, **options)

    return run


def layers_of(plan):
    specializations = [specialization for segment in plan["segments"] for specialization in segment["specializations"]]
    return {layer["name"]: layer for specialization in specializations for layer in specialization["layers"]}


def test_groups_kernels_storage_and_buffers(inspect):
    flags = "--plan", "--precision", "fp16", "--kernel", "b=conv_plain"
    plan = inspect(CONVOLUTIONS, *flags, "--json").json
    layers = layers_of(plan)
    assert (layers["a"]["group"], layers["r"]["status"]) == (["a", "r"], "FUSED")
    assert (layers["a"]["stored_as"], layers["b"]["stored_as"]) == ("float16", "float32")
    assert "--precision fp16" in layers["a"]["storage_reason"]
    assert (layers["b"]["kernels"], "forced" in layers["b"]["kernel_reason"]) == (["conv_plain"], True)
    buffers = {row["kind"]: row["bytes"] for row in plan["segments"][0]["specializations"][0]["buffers"]}
    assert buffers["inputs and outputs"] == 2 * 8 * 12 * 12 * 4
    text = inspect(CONVOLUTIONS, *flags).out
    assert all(word in text for word in ("Segment 0", "conv_plain", "float16", "temporaries", "\n+ r\n"))
    assert "Kernel of 'b': forced" in text


def test_batch_slices(inspect, monkeypatch):
    monkeypatch.setattr(batch_slices, "_CACHED_BYTES_PER_CORE", 20_000 // target_of(find_device()).cores)
    plan = inspect(CONVOLUTIONS, "--plan", "--batch", 8, "--kernel-family", "cpu", "--json").json
    assert [layers_of(plan)[name]["batch_slice"] for name in "ab"] == [2, 2]
    half = inspect(CONVOLUTIONS, "--plan", "--batch", 8, "--kernel-family", "cpu", "--precision", "fp16", "--json").json
    assert layers_of(half)["a"]["batch_slice"]
    assert "--precision fp16" in layers_of(half)["a"]["storage_reason"]


def test_segments_and_states(inspect):
    body = """present = Concat<axis=1>(past, x)  z = NonZero(x)  s = ReduceSum<keepdims=0>(x)  c = Less(s, big)
    y = If(c) <then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = Abs(x) }>"""
    model = make_model("(float[1,2] x, float[1,P] past) => (y, z, present)", body, big=1e9)
    plan = inspect(model, "--plan", "--state", "past=present", "--json").json
    reasons = {segment["reason"]: len(segment["specializations"]) for segment in plan["segments"]}
    assert (reasons["it is in the then_branch of 'y' (If)"], reasons["it is in the else_branch of 'y' (If)"]) == (1, 0)
    assert any("depend on the data of 'z'" in reason for reason in reasons)
    assert plan["states"] == [{"input": "past", "output": "present", "grows_in_place": True}]
    assert "did not run on this input" in inspect(model, "--plan").out


def test_why_a_quantized_layer_runs_in_floats(inspect):
    weights = {"q": np.ones((4, 4, 3, 3), np.int8), "s": 0.1}
    model = make_model("(float[1,4,6,6] x) => (y)", "w = DequantizeLinear(q, s) y = Conv(x, w)", **weights)
    assert "float" in layers_of(inspect(model, "--plan", "--json").json)["y"]["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--precision", "fp16"], "go with --plan"), (["--plan", "--layer", "a"], "Leave out --layer")],
)
def test_flags_that_do_not_go_together(flags, message, inspect):
    assert message in inspect(CONVOLUTIONS, *flags, status=2).err
