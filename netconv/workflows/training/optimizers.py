"""The optimizers. Their defaults and formulas are PyTorch's."""

from collections.abc import Callable

from netconv.base.training_options import TrainingOptions
from netconv.workflows.training.tape import TapeValue

GRADIENT = " (gradient)"  # ends the name of the state in which the optimizer "none" leaves a weight's gradient
_USUAL_RATES = {"sgd": 1e-3, "adam": 1e-3, "adamw": 1e-3, "rmsprop": 1e-2, "none": 0.0}
_ADAMS = ("adam", "adamw")
_ALPHA = 0.99  # the share of its average that RMSprop keeps

# Makes a state of zeros, from its name and a tensor of its shape, and returns the state's value.
NewState = Callable[[str, TapeValue], TapeValue]


def rate_of(options: TrainingOptions) -> float:
    return _USUAL_RATES[options.optimizer] if options.lr is None else options.lr


class Optimizer:
    def __init__(self, options: TrainingOptions, rate: TapeValue, new_state: NewState) -> None:
        self._options = options
        self._rate = rate
        self._new_state = new_state
        self.updates: dict[str, TapeValue] = {}  # the next value of each of its states
        if options.optimizer in _ADAMS:
            # Each is 1 - beta ** steps, which is the running average of ones.
            first, second = (self._average(f"correction {beta}", rate, 1.0, beta) for beta in options.betas)
            self._rate = rate / first
            self._root = second.then("Sqrt")
        # AdamW decays a weight by this factor. The others add the decay to the gradient.
        self._shrinking = 1.0 - rate * options.decay if options.optimizer == "adamw" else None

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
        step = gradient + weight * options.decay if options.decay and not self._shrinking else gradient
        if options.optimizer in _ADAMS:
            squares = self._average(f"{name} (squares)", weight, step * step, options.betas[1])
            average = self._average(f"{name} (average)", weight, step, options.betas[0])
            step = average / (squares.then("Sqrt") / self._root + options.eps)
        elif options.optimizer == "rmsprop":
            step = step / (self._average(f"{name} (squares)", weight, step * step, _ALPHA).then("Sqrt") + options.eps)
        if options.momentum:
            step = self._keep(f"{name} (momentum)", weight, lambda old: step + old * options.momentum)
        self.updates[name] = (weight * self._shrinking if self._shrinking else weight) - step * self._rate
