"""The element types that a session can exchange, by ONNX's numbers and ONNX Runtime's names."""

from typing import Any

import numpy as np

from netconv.base.arrays import BFLOAT16, DType
from netconv.onnxruntime.errors import InvalidArgument

_TYPES = {
    1: ("float", np.float32),
    2: ("uint8", np.uint8),
    3: ("int8", np.int8),
    4: ("uint16", np.uint16),
    5: ("int16", np.int16),
    6: ("int32", np.int32),
    7: ("int64", np.int64),
    9: ("bool", np.bool_),
    10: ("float16", np.float16),
    11: ("double", np.float64),
    12: ("uint32", np.uint32),
    13: ("uint64", np.uint64),
    16: ("bfloat16", BFLOAT16),
}
_BY_NUMBER: dict[int, DType] = {number: np.dtype(kind) for number, (_, kind) in _TYPES.items()}
NUMBERS = {dtype: number for number, dtype in _BY_NUMBER.items()}
TYPE_STRINGS = {dtype: f"tensor({_TYPES[number][0]})" for dtype, number in NUMBERS.items()}
DTYPES = {text: dtype for dtype, text in TYPE_STRINGS.items()}


def dtype_of(element_type: Any) -> DType:
    """Takes one of NumPy's types, or one of ONNX's numbers."""
    dtype = _BY_NUMBER.get(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if dtype is None or dtype not in NUMBERS:
        raise InvalidArgument(f"netconv has no tensors of the element type {element_type}.")
    return dtype
