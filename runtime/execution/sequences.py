"""Sequences and optionals, which the host keeps as lists of tensors on the device.

A ValueError says that the model or its inputs are at fault.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.values import Item, Value, ValueSequence


@dataclass(frozen=True)
class ControlInputs:
    """The inputs and attributes of a control step. An omitted input is None."""

    items: Sequence[Item]
    attributes: Mapping[str, tuple[int, ...]]
    copier: Copier

    def attribute(self, name: str, position: int = 0) -> int:
        """Returns one element of an attribute. One that is left out is 0."""
        values = self.attributes.get(name, ())
        return values[position] if position < len(values) else 0

    def item(self, position: int = 0) -> Item:
        return self.items[position] if position < len(self.items) else None

    def tensor(self, position: int = 0) -> Value:
        if not isinstance(item := self.item(position), Value):
            raise ValueError(f"its input {position} is no tensor")
        return item

    def sequence(self, position: int = 0) -> ValueSequence:
        if not isinstance(item := self.item(position), ValueSequence):
            raise ValueError(f"its input {position} is no sequence")
        return item

    def number(self, position: int, default: int | None = None) -> int:
        if self.item(position) is None and default is not None:
            return default
        return number_in(self.copier, self.item(position))

    def index(self, position: int, default: int | None = None, *, may_be_end: bool = False) -> int:
        index, length = self.number(position, default), len(self.sequence())
        last = length if may_be_end else length - 1
        if not -length <= index <= last:
            raise ValueError(f"a sequence of {length} has no position {index}")
        return index + length if index < 0 else index


def number_in(copier: Copier, item: Item) -> int:
    if not isinstance(item, Value) or item.nbytes != item.dtype.itemsize:
        raise ValueError("a condition, a count or a position must be a single value")
    return int(copier.array(item).item())


def _insert(given: ControlInputs) -> Item:
    sequence = given.sequence()
    index = given.index(2, len(sequence), may_be_end=True)
    return sequence.inserted(index, given.tensor(1))


def _erase(given: ControlInputs) -> Item:
    return given.sequence().erased(given.index(1, -1))


def _concatenate(given: ControlInputs) -> Item:
    if not given.sequence():
        raise ValueError("its sequence is empty, so its output has no shape")
    return given.copier.join(
        [*given.sequence()], given.attribute("axis"), as_new_axis=bool(given.attribute("new_axis"))
    )


def _split(given: ControlInputs) -> Sequence[Value]:
    x, axis = given.tensor(), given.attribute("axis")
    if given.item(1) is not None and given.tensor(1).shape:
        return given.copier.split(x, axis, given.copier.array(given.tensor(1)).tolist())
    if given.number(1, 1) == 1 and not given.attribute("keepdims"):  # as ONNX Runtime has it, also with a given 1
        return given.copier.split(x, axis, None)
    if (each := given.number(1, 1)) < 1 or not -len(x.shape) <= axis < len(x.shape):
        raise ValueError(f"the axis {axis} of {list(x.shape)} cannot be split into parts of {each}")
    return given.copier.split(x, axis, [min(each, x.shape[axis] - start) for start in range(0, x.shape[axis], each)])


def _element(given: ControlInputs) -> Item:
    if given.item() is None:
        raise ValueError("its optional is empty")
    return given.item()


SEQUENCE_STEPS: dict[str, Callable[[ControlInputs], Item]] = {
    "ConcatFromSequence": _concatenate,
    "Identity": ControlInputs.item,
    "Optional": ControlInputs.item,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda given: Value.of(np.array(given.item() is not None)),
    "SequenceAt": lambda given: given.sequence()[given.index(1)],
    "SequenceConstruct": lambda given: ValueSequence(map(given.tensor, range(len(given.items)))),
    "SequenceEmpty": lambda given: ValueSequence(),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda given: Value.of(np.array(len(given.sequence()), np.int64)),
    "SplitToSequence": lambda given: ValueSequence(_split(given)),
}
