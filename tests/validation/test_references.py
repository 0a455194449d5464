"""The reference is the user's own file, and the more exact side wins a mismatch."""

import numpy as np
import onnx
import onnx.parser
import pytest

from netconv.base.errors import gist
from netconv.formats.onnx import importing, reading
from netconv.ir.opsets import upgrading
from netconv.passes.fold import rounding
from tests.support.graphs import make_model, norm_weights

FUNCTION = onnx.parser.parse_model(
    """<ir_version: 9, opset_import: ["": 18, "own": 1]> g (float[3,3] x) => (float[3,3] y) { t = own.f(x) y = Neg(t) }
       <domain: "own", opset_import: ["": 18]>
       f <dim: int = 0> (a) => (b) { u = Abs(a) b = Softmax<axis: int = @dim>(u) }"""
)
OLD = make_model("(float[2,3,4] x) => (float[2,3,4] y)", "y = Softmax(x)", 11)
TRAINING = make_model(
    "(float[4,3] x) => (float[4,3] y)",
    "y, m, v = BatchNormalization<training_mode=1>(x, gamma, beta, mean, variance)",
    **norm_weights(3),
)


def spoil_statistics(operations, outputs, constants, original=importing.to_inference_form):
    operations[0].inputs[1:3] = operations[0].inputs[2:0:-1]
    return original(operations, outputs, constants)


@pytest.fixture
def validate(tmp_path, cli):
    def run(model, *flags, status=0):
        onnx.save(model, tmp_path / "m.onnx")
        return cli("validate", tmp_path / "m.onnx", *flags, status=status)

    return run


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (FUNCTION, (reading, "attributes_of", lambda node, arguments: {})),
        (OLD, (upgrading, "_EDITS", {})),
        (OLD, (upgrading.Upgrader, "upgrade", lambda self, operations, scope: operations)),
        (TRAINING, (importing, "to_inference_form", spoil_statistics)),
    ],
)
def test_a_fault_in_the_import_fails(model, fault, validate, monkeypatch):
    validate(model)
    monkeypatch.setattr(*fault)
    assert validate(model, "--per-layer", "--json", status=1).json["diagnosis"]["stage"] == "import"


def test_only_an_altered_reference_comes_with_a_notice(validate):
    assert validate(FUNCTION).err == validate(OLD).err == ""
    assert "the reference is its inference form" in validate(TRAINING).err
    assert "netconv's own unoptimized import" in validate(FUNCTION, "--per-layer").err
    repeated = make_model("(float[3] x) => (float[3] y)", "[same] a = Neg(x) [same] y = Exp(a)")
    assert "without the file's declared shapes, node names" in validate(repeated).err


def test_a_reference_whose_own_sum_is_off(validate, tmp_path):
    np.save(tmp_path / "x.npy", np.full((1, 1, 2048, 2048), 0.7, np.float32))
    model = make_model("(float[1,1,2048,2048] x) => (float[1,1,1,1] y)", "p = GlobalAveragePool(x) y = Exp(p)")
    report = validate(model, "--input", tmp_path / "x.npy", "--per-layer", "--json").json
    assert ("float64" in report["notices"][0], report["first_divergent"]) == (True, None)


def test_a_pytorch_reference_whose_own_sum_is_off(validate, tmp_path):
    np.save(tmp_path / "x.npy", np.full((1, 1, 2048, 2048), 0.7, np.float32))
    (tmp_path / "net.py").write_text("import torch\ndef make(): return torch.nn.AvgPool2d(2048)")
    model = make_model("(float[1,1,2048,2048] x) => (float[1,1,1,1] y)", "y = GlobalAveragePool(x)")
    assert "float64" in validate(model, "--input", tmp_path / "x.npy", "--torch", f"{tmp_path / 'net.py'}:make").err


def test_the_exact_reference_still_rounds_between_layers(validate, monkeypatch):
    body = "m = MatMul(x, w) a = Add(m, k) y = Sub(a, k)"
    model = make_model("(float[9,4] x) => (float[9,4] y)", body, w=(4, 4), k=1.5 * 2**23)
    validate(model)
    monkeypatch.setattr(rounding, "_SWAMPING", np.inf)
    validate(model, status=1)


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("/src/onnx/version_converter/adapters/a.h:68: adapt: Assertion `false` failed: No Adapter", "No Adapter."),
        (
            "[ONNXRuntimeError] : 1 : FAIL : Node:c /src/core/math/ops.h:560 void onnxruntime::Iterator::Append("
            "ptrdiff_t, ptrdiff_t) axis == 1 || axis == largest was false. Attempting to broadcast 2 by 3",
            "Node:c Attempting to broadcast 2 by 3.",
        ),
        ("[ShapeInferenceError] Incompatible dimensions\n\nContext", "Incompatible dimensions."),
    ],
)
def test_messages_quote_no_assertion(said, expected):
    assert gist(RuntimeError(said)) == expected


def test_random_input_for_a_length_that_must_exceed_1(validate):
    model = make_model("(float[T] x) => (float[] y)", "u = Unsqueeze(x, axes) y = Conv(u, w)", axes=[0, 1], w=(1, 1, 3))
    assert "Assuming --batch 64" in validate(model).err
