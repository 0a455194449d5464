"""Matrix products, and attention."""

import math
from typing import Any

import numpy as np

from netconv.ir.ops.elementwise import widened
from netconv.ir.ops.record import Batch, Call, Kind, NotKnownError, Operator
from netconv.ir.ops.shapes import broadcast
from netconv.ir.types import Array, Dimensions


def product_shape(a: Dimensions, b: Dimensions) -> Dimensions:
    """Returns the shape of a matrix product, by NumPy's rules for vectors and batches."""
    if not a or not b:
        raise ValueError("A scalar is no matrix")
    depths = a[-1], b[max(len(b) - 2, 0)]
    if all(isinstance(depth, int) for depth in depths) and depths[0] != depths[1]:
        raise ValueError(f"The inner sizes {depths[0]} and {depths[1]} differ")
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + b[1:][-1:]


def _gemm_shape(call: Call) -> list[Dimensions]:
    a, b = call.shape(0), call.shape(1)
    if len(a) != 2 or len(b) != 2:
        raise NotKnownError
    return [product_shape(a[:: -1 if call.attrs["transA"] else 1], b[:: -1 if call.attrs["transB"] else 1])]


def _gemm(call: Call) -> Array:
    a, b = widened(call.value(0)), widened(call.value(1))
    a, b = a.mT if call.attrs["transA"] and a.ndim > 1 else a, b.T if call.attrs["transB"] else b
    product: Array = a @ b if call.attrs["alpha"] == 1 else a @ b * call.attrs["alpha"]
    if not call.has(2) or not call.attrs["beta"]:
        return product
    return np.asarray(
        product + (call.value(2) if call.attrs["beta"] == 1 else widened(call.value(2)) * call.attrs["beta"])
    )


def _product_flops(call: Call) -> int:
    depth = call.shape()[-2:][0 if call.attrs.get("transA") else -1]
    return 2 * math.prod(call.result_shape) * depth


def matrix_product(name: str, second_factor: int = 1, **facts: Any) -> Operator:
    def shape(call: Call) -> list[Dimensions]:
        return [product_shape(call.dims(0), call.dims(second_factor))]

    return Operator(name, shape=shape, flops=_product_flops, second_factor=second_factor, batch=Batch.PRODUCT, **facts)


def _attention_flops(call: Call) -> int:
    """Counts the products of each query with every key and then every value, those of the cache too."""
    keys = call.shape(1)[-2] + (call.shape(4)[-2] if call.has(4) else 0)
    return 2 * keys * (math.prod(call.shape(0)) + math.prod(call.result_shape))


OPERATORS = [
    Operator("Attention", flops=_attention_flops, batch=Batch.EVERY_INPUT),
    Operator("Gemm", Kind.LINEAR, shape=_gemm_shape, evaluate=_gemm, flops=_product_flops, batch=Batch.PRODUCT),
    matrix_product("MatMul", kind=Kind.LINEAR, evaluate=lambda call: np.matmul(*map(widened, call.values()))),
]
