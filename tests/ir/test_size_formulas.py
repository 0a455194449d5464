"""Shape arithmetic on sizes that vary gives exactly what NumPy gives, and one trace serves all sizes."""

import math

import numpy as np
import onnx
import pytest

from netconv.ir.operation import Operation
from netconv.ir.ops.record import Known
from netconv.ir.rules import output_types
from netconv.ir.size_arithmetic import evaluate_sizes, known_from
from netconv.ir.sizes.size import size_hint
from netconv.ir.sizes.trace import Trace
from netconv.ir.types import TensorType

OPSET = 21
FLOATS = [np.float16, np.float32, np.float64]
INTEGERS = [np.int32, np.int64]


def layer(op, *inputs, outputs=1, **attrs):
    """The last output of one layer. Arrays among its inputs are constants."""
    inputs = [Known.of(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x for x in inputs]
    names = [f"y{position}" for position in range(outputs)]
    operation = Operation("layer", op, [f"x{p}" if x else "" for p, x in enumerate(inputs)], names, attrs)
    return evaluate_sizes(operation, OPSET, inputs)[names[-1]]


def cast(x, dtype):
    return layer("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def vector(sizes):
    return known_from(TensorType(np.dtype(np.int64), (len(sizes),)), np.array(sizes, object))


def element(x, position):
    return layer("Gather", x, np.int64(position))


def centered(x, t):
    """Has both signs, and for floats fractions."""
    return layer("Div", layer("Sub", x, t(150)), t(2)) if t in FLOATS else layer("Neg", layer("Sub", x, t(150)))


ANY_TYPE = {
    **{op: lambda x, t, op=op: layer(op, centered(x, t)) for op in ("Abs", "Neg", "Relu", "Sign")},
    **{op: lambda x, t, op=op: layer(op, x, element(x, 0)) for op in ("Add", "Sub", "Div", "Max", "Min")},
    **{f"Reduce{op}": lambda x, t, op=op: layer(f"Reduce{op}", x) for op in ("Max", "Min", "Sum", "Mean")},
    "Mul": lambda x, t: layer("Mul", x, t(3.3)),
    "Mod": lambda x, t: layer("Mod", centered(x, t), t(7), fmod=1),
    "Clip": lambda x, t: layer("Clip", x, t(40), element(x, 1)),
    "Clip from above": lambda x, t: layer("Clip", x, None, t(100)),
    "ReduceProd": lambda x, t: layer("ReduceProd", layer("Min", x, t(39))),
    "CumSum": lambda x, t: layer("CumSum", x, np.int64(0), reverse=1, exclusive=1),
    "Where": lambda x, t: layer("Where", np.array([True, False, True]), x, t(5)),
    "Concat": lambda x, t: layer("Concat", x, np.ones(2, t), x, axis=0),
    "Slice": lambda x, t: layer("Slice", x, np.int64([1]), np.int64([9])),
    "Split": lambda x, t: layer("Split", x, np.int64([1, 2]), outputs=2),
    "Pad": lambda x, t: layer("Pad", x, np.int64([2, -1]), t(9)),
    "Pad with zeros": lambda x, t: layer("Pad", x, np.int64([0, 1])),
    "ScatterND": lambda x, t: layer("ScatterND", np.zeros(5, t), np.int64([[4], [0], [2]]), x),
    "Comparison that holds": lambda x, t: layer("GreaterOrEqual", x, t(2)),
    "Cast to bool": lambda x, t: cast(x, bool),
}
FLOATS_ONLY = {
    **{op: lambda x, t, op=op: layer(op, centered(x, t)) for op in ("Floor", "Ceil", "Round")},
    **{op: lambda x, t, op=op: layer(op, x) for op in ("Sqrt", "Reciprocal")},
    **{op: lambda x, t, op=op: layer(op, x, t(0.1), x) for op in ("Sum", "Mean")},
    "Pow": lambda x, t: cast(layer("Pow", x, t(-0.5)), np.float32),
    "Infinite bound": lambda x, t: layer("Max", x, t(-np.inf)),
    "Scaled size": lambda x, t: cast(layer("Floor", layer("Mul", x, t(0.7))), np.int64),
    "Truncation": lambda x, t: cast(centered(x, t), np.int32),
}
INTEGERS_ONLY = {
    "Mod of a negative": lambda x, t: layer("Mod", centered(x, t), t(7)),
    "Square": lambda x, t: layer("Pow", x, t(2)),
    "Root": lambda x, t: layer("Pow", x, np.float32(0.5)),
    "Range": lambda x, t: layer("Range", element(x, 0), layer("Add", element(x, 0), t(6)), t(2)),
}
CASES = [
    pytest.param(compute, dtype, id=f"{name}-{dtype.__name__}")
    for table, dtypes in ((ANY_TYPE, FLOATS + INTEGERS), (FLOATS_ONLY, FLOATS), (INTEGERS_ONLY, INTEGERS))
    for name, compute in table.items()
    for dtype in dtypes
]


def traced(compute, sample):
    trace = Trace()
    result = compute(trace.given("x", sample, "abc"))
    trace.close()
    return trace, result


def value_of(known):
    if known.value is not None:
        return known.value
    return np.array([*map(size_hint, known.sizes.flat)], known.type.dtype).reshape(known.type.shape)


@pytest.mark.parametrize(("compute", "dtype"), CASES)
def test_one_trace_agrees_with_numpy_at_every_size(compute, dtype):
    trace, result = traced(lambda sizes: compute(cast(vector(sizes), dtype), dtype), (17, 200, 64))
    for sizes in np.random.default_rng(0).integers(2, 300, (30, 3)).tolist():
        assert trace.move_to({"x": sizes})
        expected = compute(cast(vector(sizes), dtype), dtype).value
        np.testing.assert_array_equal(value_of(result), expected, strict=True)
        if result.value is None:
            assert [*map(size_hint, result.sizes.flat)] == expected.ravel().tolist()


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: layer("Log", cast(x, np.float32)),
        lambda x: layer("Div", cast(x, np.float32), np.float32(0)),
        lambda x: layer("Max", cast(x, np.float32), np.float32(np.nan)),
        lambda x: cast(x, np.int8),
        lambda x: cast(layer("Mul", x, np.int64(1000)), np.float16),
    ],
)
def test_what_has_no_instructions_is_specialized(compute):
    trace, result = traced(lambda sizes: compute(vector(sizes)), (17, 200, 64))
    np.testing.assert_array_equal(result.value, compute(vector((17, 200, 64))).value)
    assert trace.move_to({"x": (17, 200, 64)})
    assert not trace.move_to({"x": (17, 201, 64)})


def output_shape(op, inputs):
    operation = Operation("layer", op, [f"x{p}" if x else "" for p, x in enumerate(inputs)], ["y"])
    return output_types(operation, OPSET, inputs)[0].shape


def test_resize_scales_sizes_in_float32():
    scales = np.float32([0.7, 1 / 3, 2.6])
    trace, shape = traced(
        lambda sizes: output_shape("Resize", [Known(TensorType(scales.dtype, sizes)), None, Known.of(scales)]),
        (5, 6, 7),
    )
    for size in range(2, 500):
        assert trace.move_to({"x": (size,) * 3})
        assert [*map(size_hint, shape)] == [int(np.float32(size) * scale) for scale in scales]


def test_a_range_of_floats_is_counted_in_float64():
    start, step = np.float32(9.5), np.float32(0.1)

    def shape_of(sizes):
        limit = cast(element(vector(sizes), 0), np.float32)
        return output_shape("Range", [Known.of(np.array(start)), limit, Known.of(np.array(step))])

    trace, (count,) = traced(shape_of, (20, 2, 2))
    for size in range(2, 500):
        assert trace.move_to({"x": (size, 2, 2)})
        assert size_hint(count) == max(0, math.ceil((size - float(start)) / float(step)))
