"""Tensor types: an element type, and a shape whose dimensions may be dynamic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
import onnx
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Dimension = int | str | None

BOOL = np.dtype(np.bool_)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
INT32 = np.dtype(np.int32)

# What HDF5 holds natively.
StorableType = Literal[
    "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"
]  # fmt: skip
STORABLE_TYPES = frozenset(get_args(StorableType))


@dataclass(frozen=True)
class TensorType:
    dtype: DType | None
    shape: tuple[Dimension, ...] | None

    @classmethod
    def of(cls, tensor: Any) -> Self:
        """The type of an array, a graph tensor or a bound tensor."""
        return cls(tensor.dtype, None if tensor.shape is None else tuple(tensor.shape))

    @classmethod
    def from_proto(cls, proto: onnx.TypeProto) -> Self:
        tensor = proto.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        if not tensor.HasField("shape"):
            return cls(dtype, None)
        return cls(dtype, tuple(_dimension(dim) for dim in tensor.shape.dim))

    def to_proto(self) -> onnx.TypeProto:
        if self.dtype is None:
            return onnx.TypeProto()
        return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)

    def __str__(self) -> str:
        return f"{self.dtype or '?'}{shape_text(self.shape)}"


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    # Exporters write "?" for any unknown size, so two of them need not be equal.
    return dim.dim_param if dim.dim_param not in ("", "?", "-1") else None


def static_shape(shape: Sequence[Dimension] | None) -> Shape | None:
    """The shape if every dimension is a number."""
    if shape is None:
        return None
    numbers = tuple(dim for dim in shape if isinstance(dim, int))
    return numbers if len(numbers) == len(shape) else None


def shape_text(shape: Sequence[Dimension] | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"
