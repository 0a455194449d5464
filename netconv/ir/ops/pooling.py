"""Pools with a window. The global ones are reductions."""

from collections.abc import Sequence

from netconv.ir.ops.record import Batch, Call, Kind, Operator
from netconv.ir.ops.shapes import slid
from netconv.ir.types import Dimension


def _shape(call: Call) -> list[Sequence[Dimension]]:
    return [[*call.dims()[:2], *slid(call, call.attrs["kernel_shape"])]]


OPERATORS = [
    Operator(name, Kind.POOL, shape=_shape, batch=Batch.FIRST_AXIS) for name in ("AveragePool", "LpPool", "MaxPool")
]
