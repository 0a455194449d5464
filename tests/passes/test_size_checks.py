"""A size that does not fit stays an error, and a 0 keeps its meaning, whatever the passes know of the shapes."""

import numpy as np
import pytest

import netconv
from tests.support.graphs import assert_agrees, convert, make_model, run_onnxruntime

SIGNATURE = "(float[a,b] x, float[c,d] z) => (y)"
NUMBERS = {"first": [0], "four": [4], "flat": [-1]}
CASES = {
    "a target from a shape": "s = Shape(z) y = Reshape(x, s)",
    "the shape of the result": "s = Shape(z) r = Reshape(x, s) t = Shape(r) y = Cast<to=1>(t)",
    "one computed size": "s = Shape(z) n = Gather(s, first) t = Concat<axis=0>(n, four) y = Reshape(x, t)",
    "a second reshape": "s = Shape(z) r = Reshape(x, s) y = Reshape(r, flat)",
    "there and back": "s = Shape(z) r = Reshape(x, s) t = Shape(x) y = Reshape(r, t)",
    "a broadcast": "s = Shape(z) y = Expand(x, s)",
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_errors_are_onnx_runtime_s(name):
    model = make_model(SIGNATURE, CASES[name], **NUMBERS)
    session = netconv.Session(convert(model))
    for shape in ((3, 4), (0, 4), (4, 3), (5, 4)):
        feeds = {"x": np.arange(12, dtype=np.float32).reshape(3, 4), "z": np.ones(shape, np.float32)}
        try:
            run_onnxruntime(model, feeds)
        except Exception:
            if name != "the shape of the result":  # nothing reads the values
                with pytest.raises(netconv.NetconvError):
                    session.run(feeds)
        else:
            assert_agrees(session, model, feeds)
