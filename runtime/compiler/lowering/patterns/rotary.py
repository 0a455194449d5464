"""Lowers a rotary embedding: elementwise layers around a Concat, as in x * cos + Concat(-x[half:], x[:half]) * sin.

The kernel gets an axis of extent 2 for the halves, along which it chooses between the Concat's inputs.
"""

import numpy as np

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.types import FLOAT32
from netconv.kernels.core.formula import Expression, term
from netconv.kernels.core.problems import Elementwise
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.patterns.common import Pattern, check_operands, require


def lower_rotary(pattern: Pattern) -> None:
    builder = pattern.builder
    (concat,) = (step for step in pattern.steps if step.op == "Concat")
    require(len(concat.inputs) == 2, "its Concat does not have two parts")
    result = pattern.steps[-1].result
    parts = concat.data_inputs()
    axis = concat.attrs["axis"] % len(concat.result.shape)
    half = parts[0].shape
    require(half == parts[1].shape and result.size, "the Concat's parts differ in size, or are empty")
    require(result.shape == concat.result.shape, "a value inside the group is broadcast to a larger shape")
    require(result.dtype == FLOAT32, "only float32 layers are fused")
    pattern.hide(pattern.steps)
    before = [step for step in pattern.steps[: pattern.steps.index(concat)] if concat in pattern.following(step)]
    after = [step for step in pattern.steps if step is not concat and step not in before]
    pattern.hide([*before, concat])

    def in_each_half(view: View, step: Step) -> View:
        return view.broadcast(half).unsqueeze(axis)

    def in_halves(view: View, step: Step | None = None) -> View:
        return view.broadcast(result.shape).split(axis, 2, half[axis])

    inside: dict[BoundTensor, Expression] = {}
    pattern.express(before, inside, in_each_half)
    first, second = (inside.get(part) or in_each_half(builder.view(part), concat) for part in parts)
    is_second = View.constant(np.array([0, 1], FLOAT32), key=("halves",)).unsqueeze(1, len(half) - axis)
    inside = {concat.result: term("{0} != 0.0f ? {2} : {1}", is_second, first, second)}
    pattern.express(after, inside, in_halves)
    check_operands(inside[result])
    order = builder.view(parts[1]).order if parts[1].producer not in before else None
    builder.emit(Elementwise(builder.output(result, order).map(in_halves).of(inside[result])))
