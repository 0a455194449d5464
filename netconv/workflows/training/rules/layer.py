"""What a rule is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netconv.ir.operation import Operation
from netconv.workflows.training.tape import Tape, Value


@dataclass(frozen=True)
class ForwardLayer:
    """A layer of the forward pass, with the gradients of its outputs."""

    tape: Tape
    operation: Operation
    gradients: Mapping[str, Value]  # of those of its outputs that the loss depends on

    @property
    def op(self) -> str:
        return self.operation.op

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.operation.attributes(self.tape.opset)

    @property
    def inputs(self) -> list[Value]:
        return [self.tape.value(name) for name in self.operation.inputs]

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def y(self) -> Value:
        return self.tape.value(self.operation.outputs[0])

    @property
    def dy(self) -> Value:
        return self.gradients[self.operation.outputs[0]]

    def optional(self, position: int) -> Value | None:
        return next((value for value in self.inputs[position : position + 1] if value.name), None)


# A rule returns a gradient or None for each input, in order. Gradients that no weight needs are dropped afterwards.
Rule = Callable[[ForwardLayer], Sequence[Value | None]]
