"""Sequences and optionals, which the host keeps as lists of tensors on the device. ValueError is the user's fault."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netconv.runtime.execution.values import Item, Mover, Value, ValueSequence


@dataclass(frozen=True)
class Operands:
    """Those of a control layer. An omitted one is None."""

    items: Sequence[Item]
    attrs: Mapping[str, Any]
    mover: Mover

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
        return (
            default
            if self.item(position) is None and default is not None
            else number_in(self.mover, self.item(position))
        )

    def index(self, position: int, default: int | None = None, *, may_be_end: bool = False) -> int:
        index, length = self.number(position, default), len(self.sequence())
        if not -length <= index < length + may_be_end:
            raise ValueError(f"a sequence of {length} has no position {index}")
        return index + length if index < 0 else index


def number_in(mover: Mover, item: Item) -> int:
    if not isinstance(item, Value) or item.nbytes != item.dtype.itemsize:
        raise ValueError("a condition, a count or a position must be a single value")
    return int(mover.array(item).item())


def _insert(given: Operands) -> Item:
    sequence = given.sequence()
    index = given.index(2, len(sequence), may_be_end=True)
    return sequence.inserted(index, given.tensor(1))


def _erase(given: Operands) -> Item:
    return given.sequence().erased(given.index(1, -1))


def _concatenate(given: Operands) -> Item:
    if not given.sequence():
        raise ValueError("its sequence is empty, so its output has no shape")
    return given.mover.join([*given.sequence()], given.attrs["axis"], as_new_axis=bool(given.attrs["new_axis"]))


def _split(given: Operands) -> Sequence[Value]:
    x, axis = given.tensor(), given.attrs["axis"]
    if given.item(1) is not None and given.tensor(1).shape:
        return given.mover.split(x, axis, given.mover.array(given.tensor(1)).tolist())
    if given.number(1, 1) == 1 and not given.attrs["keepdims"]:  # as ONNX Runtime has it, also with a given 1
        return given.mover.split(x, axis, None)
    if (each := given.number(1, 1)) < 1 or not -len(x.shape) <= axis < len(x.shape):
        raise ValueError(f"the axis {axis} of {list(x.shape)} cannot be split into parts of {each}")
    return given.mover.split(x, axis, [min(each, x.shape[axis] - start) for start in range(0, x.shape[axis], each)])


def _element(given: Operands) -> Item:
    if given.item() is None:
        raise ValueError("its optional is empty")
    return given.item()


STEPS: dict[str, Callable[[Operands], Item]] = {
    "ConcatFromSequence": _concatenate,
    "Identity": Operands.item,
    "Optional": Operands.item,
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
