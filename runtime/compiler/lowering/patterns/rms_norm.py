"""A square, its mean along the last axis, and the elementwise layers that apply that mean to each element."""

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.ops.reductions import reduced_axes
from netconv.ir.types import FLOAT32
from netconv.kernels.core.formula import RESULT, Expression
from netconv.kernels.core.problems import Normalize
from netconv.runtime.compiler.lowering.patterns.common import Chain, check_operands, require


def lower_rms_norm(chain: Chain) -> None:
    require(len(chain.steps) > 2, "part of the group is constant or unused")
    square, mean, *rest = chain.steps
    x = _squared(square)
    is_mean = mean.op == "ReduceMean" and mean.inputs[0] is square.result and mean.attrs["keepdims"]
    require(x and is_mean and reduced_axes(mean.call()) == (len(x.shape) - 1,), "it is no mean square of rows")
    assert x is not None
    require(x.dtype == FLOAT32 and x.size, "only float32 layers that are not empty are fused")
    require(rest[-1].result.shape == x.shape, "a value inside the group is broadcast to a larger shape")
    require(chain.reads[square.result] == 1, "the squares are read again")
    chain.hide(chain.steps)
    inside: dict[BoundTensor, Expression] = {mean.result: RESULT}
    chain.express(rest, inside, lambda view, step: view)
    check_operands(value := inside[rest[-1].result])
    view = chain.builder.view(x)
    chain.builder.emit(Normalize(chain.builder.output(rest[-1].result, view.order).of(value), view, "mean_square"))


def _squared(step: Step) -> BoundTensor | None:
    x, other = step.input(0), step.input(1)
    is_two = other is not None and other.is_constant and other.size == 1 and other.value == 2
    return x if (step.op == "Pow" and is_two) or (step.op == "Mul" and other is x) else None
