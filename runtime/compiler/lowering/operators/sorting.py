"""Operators that find the positions of extreme values."""

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.types import INT32
from netconv.kernels.core.formula import Output, argument, term
from netconv.kernels.core.problems import TopK
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.indexing import positions, take


def best_positions(builder: Builder, x: View, axis: int, count: int, *, largest: bool) -> View:
    if count > x.shape[axis]:
        raise ShapeError(f"an axis of {x.shape[axis]} has no {count} best elements")
    x = x.move(axis, -1)
    best = View.empty((*x.shape[:-1], count), INT32)
    builder.emit(TopK(Output(best), x, largest))
    return best.move(-1, axis)


def _top_k(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    axis = step.attrs["axis"]
    best = best_positions(builder, x, axis, step.integers(1)[0], largest=bool(step.attrs["largest"]))
    for tensor, value in zip(step.outputs, (take(x, axis, best), best), strict=True):
        if tensor:
            builder.store(tensor, value)


def _arg_extreme(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    axis = step.attrs["axis"]
    is_last = step.attrs["select_last_index"]
    best = best_positions(builder, x.flip(axis) if is_last else x, axis, 1, largest=step.op == "ArgMax")
    best = best.reshape(step.result.shape)
    last = term("{0} - 1 - {1}", argument(x.shape[axis]), best, dtype=np.dtype(np.int64))
    builder.store(step.result, last if is_last else best)


def _hardmax(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    axis = step.attrs["axis"]
    best = best_positions(builder, x, axis, 1, largest=True)
    builder.store(step.result, term("{0} == {1}", best, positions(x.shape[axis], axis, x.rank), dtype=x.dtype))


LOWERINGS: dict[str, Lowering] = {"ArgMax": _arg_extreme, "ArgMin": _arg_extreme, "Hardmax": _hardmax, "TopK": _top_k}
