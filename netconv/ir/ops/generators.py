"""Operators whose values follow from attributes, from shapes or from each element's position."""

import numpy as np
import onnx

from netconv.ir.ops.elementwise import widened
from netconv.ir.ops.record import Attributes, Batch, Call, Kind, Operator, by_reference
from netconv.ir.ops.shapes import product
from netconv.ir.ops.views import target_of
from netconv.ir.sizes import floats
from netconv.ir.sizes.size import maximum
from netconv.ir.types import Array, Dimension, Dimensions, is_symbol


def constant_of(attrs: Attributes) -> Array:
    """Returns the value of a Constant operator."""
    ((name, value),) = attrs.items()
    if isinstance(value, onnx.AttributeProto):  # strings that are not text
        value = onnx.helper.get_attribute_value(value)
    dtypes: dict[str, type] = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(value, dtypes.get(name.rstrip("s")))


def _read_shape(call: Call) -> Array:
    dims = call.dims()
    return np.array(product(dims) if call.op == "Size" else dims[call.attrs["start"] : call.attrs.get("end")], object)


def _filled_shape(call: Call) -> list[list[Dimension]]:
    target = target_of(call, 0)
    if any(isinstance(size, int) and size < 0 for size in target):
        raise ValueError(f"{target} is no shape")
    return [target]


def _fill(call: Call) -> Array:
    return np.full(call.result_shape, np.reshape(call.attrs.get("value", 0), ()), call.result_dtype)


def _range_shape(call: Call) -> list[Dimensions]:
    """Infers Range. Floats are counted in float64, as in ONNX Runtime and PyTorch; the onnx package uses float32."""
    start, limit, delta = (call.sizes(position).item() for position in range(3))
    if not all(isinstance(bound, int | float) for bound in (start, limit, delta)):
        return [(limit if (start, delta) == (0, 1) and is_symbol(limit) else None,)]
    if delta == 0:
        raise ValueError("Its step must not be 0")
    return [(max(0, -((start - limit) // delta)) if isinstance(delta, int) else _float_steps(start, limit, delta),)]


def _float_steps(start: float, limit: float, delta: float) -> int:
    try:
        steps = floats.divide(floats.subtract(floats.to_float(limit), floats.to_float(start)), delta)
    except FloatingPointError:
        raise ValueError("Its bounds must be finite") from None
    return maximum(0, floats.to_integer(floats.ceil(steps)))


def _range(call: Call) -> Array:
    start, _, delta = (widened(value.reshape(())) for value in call.values())
    return np.asarray(start + np.arange(call.result_shape[0]).astype(start.dtype) * delta)


def _trilu(call: Call) -> Array:
    x, (k,) = call.value(), call.integers(1) or [0]
    rows, columns = np.arange(x.shape[-2])[:, None], np.arange(x.shape[-1])
    return np.where(columns - rows >= k if call.attrs["upper"] else columns - rows <= k, x, x.dtype.type())


def _one_hot(call: Call) -> Array:
    axis, (off, on) = call.attrs["axis"], call.value(2)
    depth, indices = call.result_shape[axis], call.value().astype(np.int64)[..., None]
    is_hot = (indices == np.arange(depth)) | (indices == np.arange(-depth, 0))
    return np.asarray(np.moveaxis(np.where(is_hot, on, off), -1, axis))


OPERATORS = [
    Operator("AffineGrid", structural=(1,)),
    *(Operator(name, structural=(0,)) for name in ("BlackmanWindow", "HammingWindow", "HannWindow")),
    Operator("Constant", evaluate=lambda call: constant_of(call.attrs), takes_any_type=True),
    Operator("ConstantOfShape", structural=(0,), shape=_filled_shape, evaluate=_fill, sizes=_fill, takes_any_type=True),
    Operator("EyeLike", evaluate=lambda call: np.eye(call.shape()[0], call.shape()[1], call.attrs["k"])),
    Operator("MelWeightMatrix", structural=(0, 1), evaluate=by_reference),
    Operator("OneHot", structural=(1,), evaluate=_one_hot),
    Operator("Range", structural=(0, 1, 2), shape=_range_shape, evaluate=_range),
    *(
        Operator(name, Kind.SHAPE_READER, evaluate=_read_shape, sizes=_read_shape, takes_any_type=True)
        for name in ("Shape", "Size")
    ),
    Operator("Trilu", evaluate=_trilu, batch=Batch.OTHER_AXES, along=lambda _: [-2, -1]),
]
