"""Guesses what share of a tensor's values is not zero. The guess affects the choice of a kernel, but no result."""

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.ops.table import VIEWS

_AFTER_RELU = 0.5
_AFTER_POOL = 0.75
_LONGEST_WAY = 8


def density_of(tensor: BoundTensor | None, steps_left: int = _LONGEST_WAY) -> float:
    step = tensor.producer if tensor and steps_left else None
    if step is None or not step.inputs:
        return 1
    if _rectifies(step):
        return _AFTER_RELU
    if step.op in VIEWS or step.op == "Dropout" or (step.op == "AveragePool" and {*step.attrs["kernel_shape"]} == {1}):
        return density_of(step.inputs[0], steps_left - 1)
    return max(_AFTER_POOL, density_of(step.inputs[0], steps_left - 1)) if step.op == "MaxPool" else 1


def _rectifies(step: Step) -> bool:
    floor = step.input(1) if step.op == "Clip" else None
    return step.op == "Relu" or bool(floor and floor.weights and not floor.weights.values.any())
