"""The losses and the optimizers. Their defaults and formulas are PyTorch's."""

from collections.abc import Callable

from netconv.base.training_options import TrainingOptions
from netconv.ir.types import FLOAT32, INT64, TensorType, labelled
from netconv.workflows.training.tape import TapeValue

GRADIENT = " (gradient)"  # ends the name of the state in which the optimizer "none" leaves a weight's gradient
_USUAL_RATES = {"sgd": 1e-3, "adam": 1e-3, "rmsprop": 1e-2, "none": 0.0}
_BETAS, _ALPHA, _EPSILON = (0.9, 0.999), 0.99, 1e-8

# Makes a state of zeros, from its name and a tensor of its shape, and returns the state's value.
NewState = Callable[[str, TapeValue], TapeValue]


def rate_of(options: TrainingOptions) -> float:
    return _USUAL_RATES[options.optimizer] if options.lr is None else options.lr


def label_type(loss: str, output: TapeValue) -> TensorType:
    dims = labelled(output.dims)
    return TensorType(FLOAT32, dims) if loss == "mse" else TensorType(INT64, dims[:1] + dims[2:])


def loss_of(loss: str, output: TapeValue, labels: TapeValue) -> TapeValue:
    """Adds the loss. Its Reshapes refuse labels that would only broadcast to the output, or cover a part of it."""
    if loss == "mse":
        difference = output - labels
        return (difference.shaped_like(output) * difference.shaped_like(labels)).then("ReduceMean", keepdims=0)
    classes = output.extent(1)
    one_class = output.then("Slice", [0], [1], [1])
    labels = labels.then("Less", 0).then("Where", classes, labels)  # out of range, and not counted from the end
    picked = output.then("LogSoftmax", axis=1).then("GatherElements", labels.then("Unsqueeze", [1]), axis=1)
    return -picked.shaped_like(one_class).then("ReduceMean", keepdims=0)


class Optimizer:
    def __init__(self, options: TrainingOptions, rate: TapeValue, new_state: NewState) -> None:
        self._options = options
        self._rate = rate
        self._new_state = new_state
        self.updates: dict[str, TapeValue] = {}  # the next value of each of its states
        if options.optimizer == "adam":
            # Each is 1 - beta ** steps, which is the running average of ones.
            first, second = (self._average(f"correction {beta}", rate, 1.0, beta) for beta in _BETAS)
            self._rate = rate / first
            self._root = second.then("Sqrt")

    def _keep(self, name: str, like: TapeValue, update: Callable[[TapeValue], TapeValue]) -> TapeValue:
        old = self._new_state(name, like)
        self.updates[old.name] = update(old)
        return self.updates[old.name]

    def _average(self, name: str, like: TapeValue, new: TapeValue | float, kept: float) -> TapeValue:
        return self._keep(name, like, lambda old: old * kept + new * (1 - kept))

    def update(self, weight: TapeValue, gradient: TapeValue) -> None:
        options = self._options
        name = weight.name
        if options.optimizer == "none":
            self._keep(name + GRADIENT, weight, lambda _: gradient.then("Identity"))
            return
        step = gradient + weight * options.weight_decay if options.weight_decay else gradient
        if options.optimizer == "adam":
            squares = self._average(f"{name} (squares)", weight, step * step, _BETAS[1])
            step = self._average(f"{name} (average)", weight, step, _BETAS[0]) / (
                squares.then("Sqrt") / self._root + _EPSILON
            )
        elif options.optimizer == "rmsprop":
            step = step / (self._average(f"{name} (squares)", weight, step * step, _ALPHA).then("Sqrt") + _EPSILON)
        if options.momentum:
            step = self._keep(f"{name} (momentum)", weight, lambda old: step + old * options.momentum)
        self.updates[name] = weight - step * self._rate
