"""Every operator that has a lowering. Others run if ONNX defines them as functions of these."""

from netconv.ir.ops.searches import SUPPRESS
from netconv.ir.ops.table import VIEWS
from netconv.ir.types import BFLOAT16, FLOAT64, DType
from netconv.kernels.core.formula import VALUE_TYPES
from netconv.runtime.compiler.lowering.builder import Lowering
from netconv.runtime.compiler.lowering.operators import (
    convolution,
    copies,
    determinant,
    einsum,
    elementwise,
    fourier,
    generators,
    gradients,
    grid_sample,
    indexing,
    ngrams,
    normalization,
    pooling,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    regions,
    resize,
    searches,
    sorting,
    views,
)

_MODULES = (
    convolution,
    copies,
    determinant,
    einsum,
    elementwise,
    fourier,
    generators,
    gradients,
    grid_sample,
    indexing,
    ngrams,
    normalization,
    pooling,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    regions,
    resize,
    searches,
    sorting,
    views,
)

LOWERINGS: dict[str, Lowering] = {op: lowering for module in _MODULES for op, lowering in module.LOWERINGS.items()}
NARROWING = "To compute in float32 instead, convert with --enable-pass narrow-float64."
# These keep tables or intermediate values in float32, whatever their operands are.
_FLOAT32_INSIDE = {
    op for module in (fourier, gradients, quantization, recurrent, regions, resize) for op in module.LOWERINGS
}
_FLOAT32_INSIDE |= {"GridSample", "LRN", "MelWeightMatrix", SUPPRESS}


def is_held(dtype: DType | None) -> bool:
    """Whether a device can hold tensors of this type."""
    return dtype is not None and dtype.name in VALUE_TYPES


def takes_type(op: str, dtype: DType) -> bool:
    """Whether an operator's lowering takes tensors of this type.

    Only Cast and views take bfloat16, so binding puts any other operator on it between casts.
    """
    if dtype == BFLOAT16:
        return op == "Cast" or op in VIEWS
    return is_held(dtype) and (dtype != FLOAT64 or op not in _FLOAT32_INSIDE)
