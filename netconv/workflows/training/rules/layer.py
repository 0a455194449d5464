"""What a rule is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netconv.ir.operation import Operation
from netconv.workflows.training.tape import Tape, TapeValue


@dataclass(frozen=True)
class ForwardLayer:
    """A layer of the forward pass, with the gradients of its outputs."""

    tape: Tape
    operation: Operation
    gradients: Mapping[str, TapeValue]  # of those of its outputs that the loss depends on

    @property
    def op(self) -> str:
        return self.operation.op

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.operation.attributes(self.tape.opset)

    @property
    def inputs(self) -> list[TapeValue]:
        return [self.tape.tensor(name) for name in self.operation.inputs]

    @property
    def x(self) -> TapeValue:
        return self.inputs[0]

    @property
    def y(self) -> TapeValue:
        return self.tape.tensor(self.operation.outputs[0])

    @property
    def dy(self) -> TapeValue:
        return self.gradients[self.operation.outputs[0]]

    def optional(self, position: int) -> TapeValue | None:
        return next((value for value in self.inputs[position : position + 1] if value.name), None)


# A rule returns a gradient or None for each input, in order. Gradients that no weight needs are dropped afterwards.
Rule = Callable[[ForwardLayer], Sequence[TapeValue | None]]
