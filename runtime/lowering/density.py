"""Guesses what share of a tensor's values is not zero. It steers the choice of a kernel, and never a result."""

from netconv.model.bound import Step, Tensor

_AFTER_RELU = 0.5
_AFTER_RESIDUAL = 0.75  # a shortcut that was itself rectified leaves fewer sums negative
_KEEPING = (
    "Concat",
    "Dropout",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_LONGEST_WAY = 8


def density_of(tensor: Tensor | None, steps_left: int = _LONGEST_WAY) -> float:
    step = tensor.producer if tensor and steps_left else None
    if step is None:
        return 1
    if _rectifies(step):
        before = step.inputs[0].producer if step.inputs[0] else None
        is_residual = before and before.op in ("Add", "Sum") and not any(t.is_constant for t in before.data_inputs())
        return _AFTER_RESIDUAL if is_residual else _AFTER_RELU
    if step.op in _KEEPING or (step.op == "AveragePool" and set(step.attrs["kernel_shape"]) == {1}):
        ends = (step.inputs[0], step.inputs[-1]) if step.op == "Concat" else step.inputs[:1]
        return max(density_of(end, steps_left - 1) for end in ends)
    if step.op == "MaxPool":  # neighbours are alike, so it is about as if it chose from three
        return 1 - (1 - density_of(step.inputs[0], steps_left - 1)) ** 3
    return 1


def _rectifies(step: Step) -> bool:
    floor = step.input(1) if step.op == "Clip" else None
    return step.op == "Relu" or bool(floor and floor.weights and not floor.weights.values.any())
