"""Matrix products, and attention."""

import numpy as np

from netconv.model.ops.elementwise import widened
from netconv.model.ops.record import Call, Kind, Operator
from netconv.model.ops.shapes import broadcast
from netconv.model.types import Array, Dimensions


def product_shape(a: Dimensions, b: Dimensions) -> Dimensions:
    """By NumPy's rules for vectors and batches."""
    if not a or not b:
        raise ValueError("A scalar is no matrix")
    depths = a[-1], b[max(len(b) - 2, 0)]
    if len({depth for depth in depths if isinstance(depth, int)}) > 1:
        raise ValueError(f"The inner sizes {depths[0]} and {depths[1]} differ")
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + b[1:][-1:]


def _gemm(call: Call) -> Array:
    a, b = widened(call.value(0)), widened(call.value(1))
    a, b = a.mT if call.attrs["transA"] and a.ndim > 1 else a, b.T if call.attrs["transB"] else b
    product: Array = a @ b if call.attrs["alpha"] == 1 else a @ b * call.attrs["alpha"]
    if not call.has(2) or not call.attrs["beta"]:
        return product
    return np.asarray(
        product + (call.value(2) if call.attrs["beta"] == 1 else widened(call.value(2)) * call.attrs["beta"])
    )


OPERATORS = [
    Operator("Gemm", Kind.LINEAR, evaluate=_gemm),
    Operator(
        "MatMul",
        Kind.LINEAR,
        shape=lambda call: [product_shape(call.dims(0), call.dims(1))],
        evaluate=lambda call: np.matmul(*map(widened, call.values())),
    ),
]
