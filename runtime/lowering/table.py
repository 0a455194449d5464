"""Every operator that has a lowering. Others run if ONNX defines them as functions of these."""

from netconv.runtime.lowering import (
    convolution,
    copies,
    einsum,
    elementwise,
    fourier,
    generators,
    grid_sample,
    indexing,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sorting,
    views,
)
from netconv.runtime.lowering.builder import Lowering

_MODULES = (
    convolution,
    copies,
    einsum,
    elementwise,
    fourier,
    generators,
    grid_sample,
    indexing,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sorting,
    views,
)

LOWERINGS: dict[str, Lowering] = {op: lowering for module in _MODULES for op, lowering in module.LOWERINGS.items()}
