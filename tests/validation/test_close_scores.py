"""Models that rounding alone moves: at a threshold, or by amplifying it. A fault planted in them must still fail."""

import numpy as np
import onnx
import pytest

import netconv
from netconv.workflows.validation.subject import Subject
from tests.support.graphs import make_model

DETECTOR = """t = Tanh(x)  s = MatMul(t, w)  keep = Greater(s, threshold)  found = NonZero(keep)
    at = Squeeze(found, zero)  kept = Gather(s, at)  scores = Unsqueeze(kept, both)  b = Gather<axis=1>(boxes, at)
    triples = NonMaxSuppression(b, scores, most, overlap)  i = Gather<axis=1>(triples, two)
    {} = Gather(kept, i)  picked = Gather(at, i)  {} = Gather(sizes, picked)"""
# The Softmax keeps the Sin out of the convolution's kernel. A reference in float64 leaves so short a sum as it is.
AMPLIFIER = "c = Conv(x, w)  p = Mul(c, gain)  q = Softmax(p)  r = Max(p, q)  {} = Sin(r)  {} = Cos(r)"


def detector(outputs="yz", threshold=1.0, w=1.0, overlap=0.5, seed=0):
    """Most rows hold the same numbers in other orders, so rounding decides which of their sums exceed the threshold."""
    random = np.random.default_rng(seed)
    x = random.permuted(np.tile(random.random(300, np.float32), (60, 1)), axis=1)
    x[:20] *= np.linspace(0.5, 1.5, 20, dtype=np.float32)[:, None]
    corners = random.random((1, 60, 2), np.float32)
    weights = {"boxes": np.concatenate([corners, corners + 0.5], 2), "sizes": (60,), "w": np.full(300, w, np.float32)}
    weights |= {"threshold": threshold * float(np.tanh(x[-1], dtype=np.float64).sum()), "overlap": [overlap]}
    body = DETECTOR.format(*outputs)
    return make_model("(float[60,300] x) => (y, z)", body, **weights, zero=[0], both=[0, 1], two=2, most=[60]), x


def amplifier(outputs="yz", w=1.0, seed=0):
    random = np.random.default_rng(seed)
    x, weights = (random.standard_normal(shape, np.float32) for shape in ((1, 64, 6, 6), (8, 64, 3, 3)))
    return make_model("(float[1,64,6,6] x) => (y, z)", AMPLIFIER.format(*outputs), w=w * weights, gain=1e3), x


@pytest.fixture
def validated(tmp_path):
    def validate(build, *, seed=0, strict=False, **fault):
        source, x = build(seed=seed)
        onnx.save(source, tmp_path / "source.onnx")
        model = netconv.convert(build(seed=seed, **fault)[0])
        return netconv.validate(model, onnx=tmp_path / "source.onnx", inputs={"x": x}, per_layer=True, strict=strict)

    return validate


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.parametrize(
    ("build", "cause", "stage"),
    # The amplifier's Mul is folded, which moves ONNX Runtime's result too.
    [(detector, "near-threshold", "rounding"), (amplifier, "sensitive-model", "reference")],
)
def test_rounding_is_explained_unless_strict(build, cause, stage, seed, validated):
    result = validated(build, seed=seed)
    assert result.passed
    assert [each.kind for each in result.explanations] == [cause]
    strict = validated(build, seed=seed, strict=True)
    assert (strict.passed, strict.explanations) == (False, [])
    assert all(layer.isolated.passed for layer in strict.layers)
    assert strict.diagnosis.stage == stage


@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (detector, {"threshold": 0.9999}),  # within the tolerance of the right one
        (detector, {"overlap": 0.6}),
        (detector, {"w": 1.0003}),  # every score stays within the tolerance
        (detector, {"outputs": "zy"}),
        (amplifier, {"w": 1.0003}),
        (amplifier, {"outputs": "zy"}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_planted_fault_is_not_taken_for_rounding(build, fault, validated):
    result = validated(build, **fault)
    assert (result.passed, result.explanations) == (False, [])
    assert result.diagnosis.stage in ("import", "reference")


def test_rounding_does_not_excuse_nan(validated):
    def root(seed):
        model, x = detector(seed=seed)
        threshold = onnx.numpy_helper.to_array(next(t for t in model.graph.initializer if t.name == "threshold"))
        body = "t = Tanh(x)  s = MatMul(t, w)  u = Transpose(s)  d = Sub(u, threshold)  y = Sqrt(d)"
        return make_model("(float[60,300] x) => (y)", body, w=np.ones((300, 1), np.float32), threshold=threshold), x

    result = validated(root)
    assert not result.passed
    assert "NaN" in result.references[0].outputs[0].problem


def test_a_wrong_layer_is_named_although_its_error_fades_on_the_way(validated):
    def fading(seed, k=1e-4):
        x = np.random.default_rng(seed).standard_normal((2, 8), np.float32)
        body = "a = Mul(x, k)  m = Softmax(a)  t = Transpose(m)  z = Sub(t, mean)"
        return make_model("(float[2,8] x) => (z)", body, k=k, mean=1 / 8), x

    result = validated(fading, k=2e-4)
    assert [layer.cumulative.passed for layer in result.layers][:2] == [False, True]
    assert result.diagnosis.explanation.startswith("Layer 'a' is the first to diverge")


def test_agreeing_layers_do_not_excuse_outputs_that_are_not_theirs(validated, monkeypatch):
    right = Subject.outputs
    monkeypatch.setattr(Subject, "outputs", lambda *given: {name: x + 0.002 for name, x in right(*given).items()})
    assert not validated(amplifier).passed
