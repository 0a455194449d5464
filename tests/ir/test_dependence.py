"""What each tensor's value depends on."""

from pathlib import Path

import numpy as np

from netconv.analysis.dependence import Origin, independent_tensors, tensor_origins
from netconv.formats.onnx.importing import from_proto
from tests.support.graphs import make_model

LOOP = """y = Loop(n, yes, w) <body = b (int64 i, bool go, float[2] sum) => (bool more, float[2] next) {{
    more = Identity(go)  next = Add(sum, {addend}) }}>"""


def model_of(outputs, body):
    weights = {"w": np.ones(2, np.float32), "n": np.array(3), "yes": np.array(True)}
    return from_proto(make_model(f"(float[N] x) => ({outputs})", body, **weights), Path())


def test_shapes_and_weights_do_not_depend_on_data():
    model = model_of("a, b, c", "a = Neg(w)  s = Shape(x)  b = Mul(s, n)  c = Neg(x)")
    origins = tensor_origins(model)
    assert [origins[name] for name in "abc"] == [Origin.WEIGHTS, Origin.SHAPES, Origin.DATA]
    assert independent_tensors(model) & set("abcx") == {"a", "b"}


def test_random_numbers_count_as_data():
    model = model_of("a, b", "a = RandomNormalLike(w)  b = RandomNormalLike(x)")
    assert tensor_origins(model)["a"] == Origin.DATA
    origins = tensor_origins(model, draws=Origin.KERNELS)
    assert (origins["a"], origins["b"]) == (Origin.KERNELS, Origin.DATA)


def test_a_loop_depends_on_what_its_body_reads():
    for addend, expected in (("w", Origin.KERNELS), ("x", Origin.DATA)):
        origins = tensor_origins(model_of("y", LOOP.format(addend=addend)))
        assert origins["next"] == origins["y"] == expected
