"""Every operator's record, and the sets of operators that follow from them."""

from netconv.ir.ops import (
    control,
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
from netconv.ir.ops.record import Kind, Operator

CATEGORIES = (
    control,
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
    sorting,
    views,
)
OPERATORS: dict[str, Operator] = {operator.name: operator for category in CATEGORIES for operator in category.OPERATORS}
_RECORDS = OPERATORS | {operator.name: operator for operator in searches.OPERATORS}
_OPAQUE = Operator("")


def record_of(op: str) -> Operator:
    """Returns an operator's record. For an operator without one it is empty, and netconv knows only what onnx does."""
    return _RECORDS.get(op, _OPAQUE)


def _of_kind(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, operator in OPERATORS.items() if operator.kind in kinds)


VIEWS = _of_kind(Kind.VIEW)
ACTIVATIONS = _of_kind(Kind.ACTIVATION)
ELEMENTWISE = _of_kind(Kind.ACTIVATION, Kind.ELEMENTWISE)
LINEAR = _of_kind(Kind.LINEAR)
REDUCTIONS = _of_kind(Kind.REDUCTION)
POOLS = _of_kind(Kind.POOL)
# Their kernels can do elementwise work on each result before they store it.
GROUP_HEADS = (
    LINEAR | ELEMENTWISE | REDUCTIONS | POOLS | _of_kind(Kind.NORMALIZATION) | {"Resize", quantization.QUANTIZE}
)
