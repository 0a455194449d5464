"""Tensor types: an element type, and a shape whose dimensions may be dynamic."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Self, get_args

import numpy as np
import onnx

from netconv.base.arrays import BFLOAT16 as BFLOAT16
from netconv.base.arrays import Array as Array
from netconv.base.arrays import DType as DType
from netconv.base.arrays import Shape as Shape
from netconv.base.errors import NetconvError

Dimension = int | str | None
Dimensions = tuple[Dimension, ...]

BOOL = np.dtype(np.bool_)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT8 = np.dtype(np.uint8)
NARROW_FLOATS = (BFLOAT16, FLOAT16)  # they are computed in float32
NARROW_INTEGERS = (INT8, UINT8, INT16, np.dtype(np.uint16))  # float32 holds each of their values

# Shapes, axes and pads are never longer than this. Anything longer is treated as weights or data.
SMALL_TENSOR = 1024

# What HDF5 holds natively.
StorableType = Literal[
    "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"
]  # fmt: skip
# The rest of ONNX's, which need format version 2 or later.
ExtraType = Literal[
    "bfloat16", "complex64", "complex128", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "int2", "int4", "string", "uint2", "uint4",
]  # fmt: skip
STORABLE_TYPES = frozenset(get_args(StorableType))
# Any device takes these. It takes float64 and bfloat16 only as data: such constants are evaluated on the host.
DEVICE_TYPES = STORABLE_TYPES - {"float64"}


@dataclass(frozen=True)
class TensorType:
    dtype: DType | None
    shape: Dimensions | None
    container: bytes = b""  # for a sequence, map or optional, which has neither of those: its serialized TypeProto

    @classmethod
    def of(cls, tensor: Any) -> Self:
        """Returns the type of an array, a graph tensor or a bound tensor."""
        return cls(
            tensor.dtype, None if tensor.shape is None else tuple(tensor.shape), getattr(tensor, "container", b"")
        )

    @classmethod
    def from_proto(cls, proto: onnx.TypeProto) -> Self:
        if (field := proto.WhichOneof("value")) not in (None, "tensor_type"):
            if field in ("optional_type", "sequence_type"):
                cls.from_proto(getattr(proto, field).elem_type)  # checks it
            return cls(None, None, proto.SerializeToString())
        tensor = proto.tensor_type
        if tensor.elem_type not in onnx.TensorProto.DataType.values():
            raise NetconvError(
                f"ONNX has no element type {tensor.elem_type}. The file is damaged, or needs a newer onnx."
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        if not tensor.HasField("shape"):
            return cls(dtype, None)
        return cls(dtype, tuple(_dimension(dim) for dim in tensor.shape.dim))

    def to_proto(self) -> onnx.TypeProto:
        if self.dtype is None:
            proto = onnx.TypeProto()
            proto.ParseFromString(self.container)
            return proto
        return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)

    def __str__(self) -> str:
        if self.container:
            return str(self.to_proto().WhichOneof("value")).removesuffix("_type")
        return f"{type_name(self.dtype) or '?'}{shape_text(self.shape)}"


UNKNOWN = TensorType(None, None)


def contradict(first: TensorType, second: TensorType) -> bool:
    """Tells whether no tensor can have both types."""
    if first.dtype is not None and second.dtype is not None and first.dtype != second.dtype:
        return True
    if first.shape is None or second.shape is None:
        return False
    sizes = zip(first.shape, second.shape, strict=False)
    return len(first.shape) != len(second.shape) or any(type(a) is type(b) is int and a != b for a, b in sizes)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    # Exporters write "?" for any unknown size, so two of them need not be equal.
    return dim.dim_param if dim.dim_param not in ("", "?", "-1") else None


@cache  # NumPy works a name out anew each time
def type_name(dtype: DType | None) -> str | None:
    return None if dtype is None else "string" if dtype.kind == "O" else dtype.name


def type_named(name: str) -> DType:
    return np.dtype(object if name == "string" else name)


def static_shape(shape: Sequence[Dimension] | None) -> Shape | None:
    """Returns the shape if every dimension is a number, or else None."""
    if shape is None:
        return None
    numbers = tuple(dim for dim in shape if isinstance(dim, int))
    return numbers if len(numbers) == len(shape) else None


def shape_text(shape: Sequence[Dimension] | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in labelled(shape)) + "]"


# Inference tells dynamic sizes apart by symbols. A symbol is a label, which may be empty, then this, then where
# the size first appears. Exporters give one name to sizes that differ, so equal labels prove nothing.
_ORIGIN = "\0"


def symbol(label: Dimension, tensor: str, axis: int) -> str:
    return f"{label or ''}{_ORIGIN}{tensor}:{axis}"


def product_symbol(number: int, symbols: Sequence[str]) -> str:
    """Returns the symbol of a number times other symbols. Equal products get the same one."""
    return symbols[0] if number == 1 and len(symbols) == 1 else _ORIGIN + json.dumps([number, *sorted(symbols)])


def factors_of(dim: int | str) -> tuple[int, list[str]]:
    """Splits a size into the number and the symbols whose product it is."""
    if isinstance(dim, int):
        return dim, []
    if not dim.endswith("]"):  # any other symbol ends in its axis
        return 1, [dim]
    number, *symbols = json.loads(dim.removeprefix(_ORIGIN))
    return number, symbols


def is_symbol(dim: Dimension) -> bool:
    return isinstance(dim, str) and _ORIGIN in dim


def labelled(shape: Sequence[Dimension]) -> Dimensions:
    """Returns the shape as users see it, with labels in place of symbols."""
    return tuple((dim.partition(_ORIGIN)[0] or None) if isinstance(dim, str) else dim for dim in shape)
