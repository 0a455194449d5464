import numpy as np
import pytest

from tests.support.graphs import checked, decisions, make_model, operators

IMAGE = "(float[N,2,7,6] x) => (float[] y)"
ONE_SIDED = [0, 0, 1, 0, 0, 0, 0, 2]
CONV, POOL = "Conv<pads=[1,0,0,1]>(p, w)", "kernel_shape=[3,3], strides=[2,2]"


def padded(reader, pads=ONE_SIDED, value=0.0):
    return make_model(IMAGE, f"p = Pad(x, pads, value) y = {reader}", w=(3, 2, 3, 3), pads=pads, value=value)


@pytest.mark.parametrize(
    ("reader", "value"),
    [
        (CONV, 0.0),
        ('Conv<auto_pad="VALID">(p, w)', 0.0),
        (f"AveragePool<{POOL}>(p)", 0.0),
        (f"AveragePool<{POOL}, pads=[1,1,0,0], count_include_pad=1>(p)", 0.0),
        (f"MaxPool<{POOL}>(p)", -np.inf),
    ],
)
def test_folds(reader, value):
    assert checked(padded(reader, value=value)).folded == {"y": ["p"]}


@pytest.mark.parametrize(
    ("reader", "changes", "reason"),
    [
        (f"MaxPool<{POOL}>(p)", {}, "pads with -inf"),
        (f"AveragePool<{POOL}, pads=[1,1,0,0]>(p)", {}, "divisor"),
        (f"AveragePool<{POOL}, ceil_mode=1>(p)", {}, "ceil_mode"),
        ("AveragePool<kernel_shape=[2,2]>(p)", {}, "smaller than its window"),
        ('Conv<auto_pad="SAME_UPPER">(p, w)', {}, "auto_pad"),
        (CONV, {"value": 1.5}, "pads with 0"),
        (CONV, {"pads": [0, 0, -1, 1, 0, 0, 1, -2]}, "crops"),
        (CONV, {"pads": [1, 0, 0, 0, 0, 0, 0, 0]}, "batch or channel"),
    ],
)
def test_declines(reader, changes, reason):
    assert reason in decisions(checked(padded(reader, **changes)), "fold-pad", "declined")[0].reason


def test_a_shared_pad_stays():
    body = f"p = Pad(x, pads) y = {CONV} z = Neg(p)"
    model = make_model("(float[N,2,7,6] x) => (float[] y, float[] z)", body, w=(3, 2, 3, 3), pads=ONE_SIDED)
    assert operators(checked(model)) == ["Pad", "Conv", "Neg"]


def test_pad_with_axes():
    model = make_model(IMAGE, f'p = Pad(x, pads, "", axes) y = {CONV}', 18, w=(3, 2, 3, 3), pads=[2, 1], axes=[-1])
    assert operators(checked(model)) == ["Conv"]
