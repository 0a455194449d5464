"""Lowers RMSNorm: a square, its mean along the last axis, and the elementwise layers that apply that mean."""

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.ops.reductions import reduced_axes
from netconv.kernels.core.formula import RESULT, Expression
from netconv.kernels.core.problems import Normalize
from netconv.runtime.compiler.lowering.patterns.common import Pattern, check_operands, require


def lower_rms_norm(pattern: Pattern) -> None:
    require(len(pattern.steps) > 2, "part of the group is constant or unused")
    square, mean, *rest = pattern.steps
    x = _squared(square)
    is_mean = mean.op == "ReduceMean" and mean.inputs[0] is square.result and mean.attrs["keepdims"]
    require(
        x and is_mean and reduced_axes(mean.call()) == (len(x.shape) - 1,),
        "it does not start with the mean square of each row",
    )
    assert x is not None
    require(x.size, "its input is empty")
    require(rest[-1].result.shape == x.shape, "a value inside the group is broadcast to a larger shape")
    require(pattern.reads[square.result] == 1, "the squares are read again")
    pattern.hide(pattern.steps)
    inside: dict[BoundTensor, Expression] = {mean.result: RESULT}
    pattern.express(rest, inside, lambda view, step: view)
    check_operands(value := inside[rest[-1].result])
    view = pattern.builder.view(x)
    pattern.builder.emit(Normalize(pattern.builder.output(rest[-1].result, view.order).of(value), view, "mean_square"))


def _squared(step: Step) -> BoundTensor | None:
    """Returns the tensor that the step squares, if it does that."""
    x, other = step.input(0), step.input(1)
    is_two = other is not None and other.is_constant and other.size == 1 and other.value == 2
    return x if (step.op == "Pow" and is_two) or (step.op == "Mul" and other is x) else None
