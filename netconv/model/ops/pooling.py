"""Pools with a window. The global ones are reductions."""

from netconv.model.ops.record import Kind, Operator
from netconv.model.ops.shapes import slid

OPERATORS = [
    Operator(name, Kind.POOL, shape=lambda call: [[*call.dims()[:2], *slid(call, call.attrs["kernel_shape"])]])
    for name in ("AveragePool", "LpPool", "MaxPool")
]
