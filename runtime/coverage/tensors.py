"""What is known of a tensor in many cases at once, without its data."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from netconv.base.arrays import Array, DType, Shape
from netconv.runtime.coverage.cases import Cases
from netconv.runtime.coverage.columns import Column
from netconv.runtime.plan.guard_inputs import RANDOM_KEY, GuardInputs, elements_key, split_key
from netconv.runtime.plan.specialization import SizeLabel

_ANY_KEY = np.array([2**30 + 12345, 2**29 + 6789])  # no guard depends on which key it is


@dataclass(frozen=True, eq=False)
class Outline:
    """A tensor in those `cases` in which it has one type, one rank and one order of axes."""

    cases: Array
    dtype: DType
    shape: tuple[Column, ...]
    order: Shape = ()
    capacity: tuple[Column, ...] = ()
    labels: Sequence[SizeLabel | None] = ()
    elements: dict[int, Column] = field(default_factory=dict)  # those that are known, or have been drawn so far

    @property
    def size(self) -> Column:
        return math.prod(self.shape)


# A tensor's outlines in each of the cases. There are few, and mostly one.
Outlines = list[Outline]
Scope = Mapping[str, Outlines]
# Gives the element of an input, by the input's name and the element's position.
DrawElement = Callable[[str, int], Column]


def merged(outlines: Iterable[Outline]) -> Outlines:
    """Joins those that differ only in their sizes. Their cases must not overlap."""
    by_form: dict[Hashable, Outline] = {}
    for new in (outline for outline in outlines if outline.cases.any()):
        form = new.dtype, len(new.shape), new.order
        by_form[form] = _joined(by_form[form], new) if form in by_form else new
    return list(by_form.values())


def _joined(old: Outline, new: Outline) -> Outline:
    def either(a: Column, b: Column) -> Column:
        is_same = a is b or (not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray) and a == b)
        return a if is_same else np.where(new.cases, b, a)

    capacities = (old.capacity or old.shape, new.capacity or new.shape) if old.capacity or new.capacity else ((), ())
    unlabelled = (None,) * len(old.shape)
    return replace(
        old,
        cases=old.cases | new.cases,
        shape=tuple(map(either, old.shape, new.shape)),
        capacity=tuple(map(either, *capacities)),
        labels=[a or b for a, b in zip(old.labels or unlabelled, new.labels or unlabelled, strict=True)],
        elements={at: either(value, new.elements[at]) for at, value in old.elements.items() if at in new.elements},
    )


def within(outlines: Outlines, cases: Array) -> Outlines:
    return [replace(each, cases=common) for each in outlines if (common := each.cases & cases).any()]


def together(tensors: Sequence[Outlines], cases: Array) -> Iterator[tuple[Array, list[Outline]]]:
    """Yields each combination of the tensors' outlines that occurs, with the cases in which it does."""
    while cases.any():
        case = np.unravel_index(cases.argmax(), cases.shape)
        chosen = [each[0] if len(each) == 1 else next(own for own in each if own.cases[case]) for each in tensors]
        common = cases
        for outline, outlines in zip(chosen, tensors, strict=True):
            if len(outlines) > 1:
                common = common & outline.cases
        yield common, chosen
        cases = cases & ~common


class _Single(NamedTuple):
    dtype: DType
    shape: Shape
    array: Array | None
    order: Shape
    capacity: Shape
    labels: Sequence[SizeLabel | None]


class InputColumns:
    """The guard inputs of one segment in all cases, under the keys that `GuardInputs` has."""

    def __init__(self, cases: Cases, tensors: Mapping[str, Outline], draw: DrawElement) -> None:
        self._cases, self._tensors, self._draw = cases, tensors, draw

    def _numbers(self, name: str, part: str) -> Sequence[Column]:
        tensor = self._tensors[name]
        if part == "capacity":
            return tensor.capacity or tensor.shape
        return (*tensor.shape, -1, *tensor.order) if tensor.order else tensor.shape

    def length(self, key: str) -> Column:
        name, part = split_key(key)
        if name == RANDOM_KEY:
            return len(_ANY_KEY)
        return self._tensors[name].size if part == "elements" else len(self._numbers(name, part))

    def number(self, key: str, position: int) -> Column:
        name, part = split_key(key)
        if name == RANDOM_KEY:
            return int(_ANY_KEY[position])
        if part != "elements":
            return self._numbers(name, part)[position]
        elements = self._tensors[name].elements
        if position not in elements:
            elements[position] = self._draw(name, position)
        return elements[position]

    def weight(self) -> Column:
        """Roughly, how much work the inputs are."""
        return sum(tensor.size for tensor in self._tensors.values())

    def of_case(self, case: int) -> GuardInputs:
        def numbers(columns: Iterable[Column]) -> tuple[Any, ...]:
            return tuple(self._cases.at(column, case) for column in columns)

        def read(name: str) -> Array:
            if name == RANDOM_KEY:
                return _ANY_KEY
            single = singles[name]
            columns = (self.number(elements_key(name), position) for position in range(math.prod(single.shape)))
            return np.array(numbers(columns), single.dtype).reshape(single.shape)

        singles: dict[str, Any] = {
            name: _Single(each.dtype, numbers(each.shape), None, each.order, numbers(each.capacity), each.labels)
            for name, each in self._tensors.items()
        }
        return GuardInputs(singles, read)
