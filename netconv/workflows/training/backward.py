"""Goes through the forward layers in reverse, and adds each one's gradients by its rule."""

from collections.abc import Collection, Mapping, Sequence

from netconv.base.errors import UnsupportedError
from netconv.ir.operation import Operation
from netconv.ir.ops.quantization import RESCALING
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of
from netconv.ir.types import FLOAT32
from netconv.workflows.training.rules import elementwise, linear, movement, reductions
from netconv.workflows.training.rules.layer import ForwardLayer, Rule
from netconv.workflows.training.tape import NoGradientError, Tape, TapeValue

RULES = elementwise.RULES | linear.RULES | movement.RULES | reductions.RULES
BACKWARD = " (backward)"
_FLAT = ("Ceil", "EyeLike", "Floor", "Round", "Sign")  # their gradient is zero


def carriers(operation: Operation) -> list[str]:
    """The inputs through which a gradient flows."""
    record = record_of(operation.op)
    if record.kind in (Kind.SHAPE_READER, Kind.RANDOM) or operation.op in _FLAT:
        return []
    inputs = operation.inputs[:1] if operation.op in ("CastLike", "Resize", *RESCALING) else operation.inputs
    return [name for position, name in enumerate(inputs) if name and position not in record.structural]


class Backward:
    def __init__(
        self, tape: Tape, layers: Sequence[Operation], own_rules: Mapping[str, Rule], weights: Collection[str]
    ):
        self._tape = tape
        self._layers = layers
        self._own_rules = own_rules
        self._follows_weights = set(weights)
        quantized: set[str] = set()  # these integers stand for floats, so a gradient must not end at them unnoticed
        for operation in layers:
            if self._follows_weights.isdisjoint(inputs := carriers(operation)):
                continue
            kinds = {name: tape.tensor(name).type.dtype for name in operation.outputs if name}
            self._follows_weights.update(n for n, dtype in kinds.items() if dtype is None or dtype.kind not in "biu")
            if operation.op.endswith("QuantizeLinear") or not quantized.isdisjoint(inputs):
                integers = {n for n, dtype in kinds.items() if dtype and dtype.kind in "iu" and dtype.itemsize < 8}
                quantized |= integers
                self._follows_weights |= integers

    def gradients(self, loss: TapeValue, origins: Mapping[str, Sequence[str]]) -> dict[str, TapeValue]:
        """Adds the backward pass, and returns the gradient of each tensor between a weight and the loss."""
        found = {loss.name: self._tape.add("Identity", 1.0)}
        for operation in reversed(self._layers):
            if given := {name: found[name] for name in operation.outputs if name in found}:
                self._tape.begin(operation.name + BACKWARD, origins[operation.name])
                try:
                    for name, gradient in self._apply(operation, given):
                        found[name] = found[name] + gradient if name in found else gradient
                except NoGradientError as error:
                    problem = f"it cannot be trained through: {error}. --freeze the layers before it, if they may stay."
                    raise operation.error(problem, UnsupportedError) from error
        return found

    def _apply(self, operation: Operation, given: Mapping[str, TapeValue]) -> list[tuple[str, TapeValue]]:
        wanted = self._follows_weights.intersection(carriers(operation))
        if not wanted:
            return []
        if (rule := self._own_rules.get(operation.name) or RULES.get(operation.op)) is None:
            raise NoGradientError(f"netconv has no rule for the gradient of {operation.op}")
        if any(self._tape.tensor(name).type.dtype != FLOAT32 for name in (*wanted, *given)):
            raise NoGradientError("only float32 is trained")
        if operation.op != "Split" and list(given) != operation.outputs[:1]:
            raise NoGradientError("the loss depends on an output other than its first")
        results = [*rule(ForwardLayer(self._tape, operation, given)), *[None] * len(operation.inputs)]
        pairs = [(name, result) for name, result in zip(operation.inputs, results, strict=False) if result]
        if missing := wanted - {name for name, _ in pairs}:
            raise NoGradientError(f"netconv has no rule for the gradient of its input {min(missing)!r}")
        return [(name, result) for name, result in pairs if name in wanted]
