"""Sessions of `netconv.onnxruntime` beside ONNX Runtime's."""

import numpy as np
import onnxruntime

import netconv.onnxruntime as ort
from tests.support.graphs import assert_close, make_model

NETCONV = "NetconvExecutionProvider"


def affine(scale=1.0, size=4):
    """Two outputs of x, whose rows have that size."""
    signature = f"(float[N, {size}] x) => (float[N, {size}] y, float[N, {size}] z)"
    weights = scale * np.random.default_rng(0).standard_normal((size, size), np.float32)
    return make_model(signature, "y = MatMul(x, w)\nz = Relu(y)", w=weights)


def rows(count, size=4, seed=1):
    return {"x": np.random.default_rng(seed).standard_normal((count, size), np.float32)}


def opened(model, options=None, **provider_options):
    source = model.SerializeToString() if hasattr(model, "graph") else model
    return ort.InferenceSession(source, options, [(NETCONV, provider_options)])


def reference(model, options=None):
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_outputs(actual, expected, tolerance=1e-5):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_outputs(ours, theirs, tolerance)
    elif expected is not None:
        assert_close(actual, expected, tolerance)


def assert_runs_alike(session, model, feed, names=None):
    assert_outputs(session.run(names, feed), reference(model).run(names, feed))
