"""Casts around the operators that took fewer element types in an old opset, and the check of those types."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from netconv.ir.inference import NOTHING_KNOWN
from netconv.ir.opsets.editor import LayerEditor, require
from netconv.ir.types import BFLOAT16, FLOAT32, FLOAT64, INT64, DType, TensorType, type_name


def type_code(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def check_types(layer: LayerEditor, old: onnx.defs.OpSchema) -> None:
    """Requires types that the old schema allows, and the same type for operands that share a type parameter."""
    outputs = [layer.scope.get(name, NOTHING_KNOWN).type if name else None for name in layer.operation.outputs]
    inputs = [layer.known(p).type if name else None for p, name in enumerate(layer.operation.inputs)]
    bound: dict[str, DType] = {}
    for verb, kinds, parameters in (("took", inputs, old.inputs), ("gave", outputs, old.outputs)):
        for position, kind in enumerate(kinds):
            if kind is None or (kind.dtype is None and not kind.container):
                continue
            parameter = parameters[min(position, len(parameters) - 1)]
            require(_is_among(kind, parameter.types), f"it {verb} no {type_name(kind.dtype) or kind}")
            if kind.dtype is not None and parameter.is_homogeneous:
                first = bound.setdefault(parameter.type_str, kind.dtype)
                require(first == kind.dtype, f"it could not mix {first} and {kind.dtype}")


def _is_among(kind: TensorType, allowed: Iterable[str]) -> bool:
    if kind.dtype is not None:
        return f"tensor({onnx.TensorProto.DataType.Name(type_code(kind.dtype)).lower()})" in allowed
    return any(name.startswith(str(kind)[:3]) for name in allowed)  # seq, map or optional


def _cast_input(layer: LayerEditor, position: int, dtype: DType) -> None:
    known = layer.known(position)
    if known.type.dtype is None or known.type.dtype == dtype:
        return
    if known.value is not None:
        layer.set_input(position, layer.constant(f"input{position}", known.value, dtype))
    else:
        layer.set_input(position, layer.add("Cast", layer.input(position), to=type_code(dtype)))


def _compute_in(layer: LayerEditor, dtype: DType, positions: Iterable[int], result: DType) -> None:
    for position in positions:
        _cast_input(layer, position, dtype)
    if dtype != result:
        layer.follow("Cast", to=type_code(result))


def _input_types(layer: LayerEditor) -> list[DType]:
    """Returns the element types of the inputs, or an empty list unless all are known."""
    kinds = [layer.known(position).type.dtype for position in range(len(layer.operation.inputs))]
    known = [dtype for dtype in kinds if dtype is not None]
    return known if len(known) == len(kinds) else []


def _widest(dtypes: Sequence[DType]) -> DType:
    return np.result_type(*(FLOAT32 if dtype == BFLOAT16 else dtype for dtype in dtypes))


def batch_norm_in_one_type(layer: LayerEditor) -> None:
    if len(set(dtypes := _input_types(layer))) > 1 and not layer.is_native:
        _compute_in(layer, _widest(dtypes), range(len(dtypes)), dtypes[0])


def pow_in_one_type(layer: LayerEditor) -> None:
    """Casts the base and the exponent to one float type, as the old Pow required."""
    if not (dtypes := _input_types(layer)) or layer.is_native:
        return
    base, exponent = dtypes
    value = layer.known(1).value
    if base.kind in "iu":
        require(base.itemsize < 8 or exponent.kind == "f", "it took only floats, which would round a 64-bit power")
        dtype = FLOAT64
    else:
        with np.errstate(all="ignore"):
            fits = value is not None and np.array_equal(value.astype(base).astype(exponent), value)
        dtype = _widest([base] if fits else dtypes)
    _compute_in(layer, dtype, (0, 1), base)


def indices_as_int64(layer: LayerEditor) -> None:
    _cast_input(layer, 1, INT64)


def quantize_in_one_type(layer: LayerEditor) -> None:
    """Casts the input to the scale's type, which is the type of the division."""
    if (scale := layer.known(1).type.dtype) is not None and scale.kind == "f" and not layer.is_native:
        _cast_input(layer, 0, scale)


def dequantize_to_the_scale_type(layer: LayerEditor) -> None:
    """Adds casts, since the old result had the scale's type, which was float32 before opset 19."""
    if (scale := layer.known(1).type.dtype) is None or layer.is_native:
        return
    code = layer.attrs.pop("output_dtype", 0)
    result = onnx.helper.tensor_dtype_to_np_dtype(code) if code else scale
    _compute_in(layer, result if layer.opset >= 19 and result == scale else FLOAT32, [1], result)
