"""Reductions, global pools and softmax."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from netconv.kernels.formula import RESULT, Expression, Output, term
from netconv.kernels.problems import Normalize, Reduce
from netconv.kernels.view import View
from netconv.model.binding import Step
from netconv.model.types import FLOAT32, DType
from netconv.runtime.lowering.builder import Builder, Lowering
from netconv.runtime.lowering.elementwise import apply

Kind = Literal["sum", "product", "max", "min"]

_KINDS: dict[str, Kind] = {
    "GlobalAveragePool": "sum",
    "GlobalMaxPool": "max",
    "ReduceMax": "max",
    "ReduceMean": "sum",
    "ReduceMin": "min",
    "ReduceProd": "product",
    "ReduceSum": "sum",
}


def reduce_into(builder: Builder, output: Output, x: View, axes: Sequence[int], kind: Kind) -> None:
    """`output` may keep the reduced axes, with extent 1."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    builder.emit(Reduce(output.map(lambda view: view.reshape(shape)), x.permute([*kept, *axes]), kind))


def mean_of(total: Expression, x: View, axes: Sequence[int]) -> Expression:
    """The count follows the input's size, so it is an operand and not part of the source."""
    dtype: DType = FLOAT32 if x.dtype.kind == "f" else x.dtype
    count = View.constant(np.array(math.prod(x.shape[axis] for axis in axes), dtype))
    return apply("Div", term("{0}", total, dtype=dtype), count)


def _axes(step: Step, rank: int) -> list[int]:
    if step.op.startswith("Global"):
        return list(range(2, rank))
    axes = step.integers(1) or ([] if step.attrs["noop_with_empty_axes"] else range(rank))
    return sorted({axis % rank for axis in axes})


def _reduce(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    axes = _axes(step, x.rank)
    output = builder.output(step.result, x.order if len(step.result.shape) == x.rank else None)
    if step.op in ("GlobalAveragePool", "ReduceMean"):
        output = output.of(mean_of(RESULT, x, axes))
    reduce_into(builder, output, x, axes, _KINDS[step.op])


def _softmax(builder: Builder, step: Step) -> None:
    x, axis = builder.view(step.inputs[0]), step.attrs["axis"]
    output = builder.output(step.result, x.order).map(lambda view: view.move(axis, -1))
    builder.emit(Normalize(output, x.move(axis, -1), "softmax" if step.op == "Softmax" else "log_softmax"))


LOWERINGS: dict[str, Lowering] = {**dict.fromkeys(_KINDS, _reduce), "LogSoftmax": _softmax, "Softmax": _softmax}
