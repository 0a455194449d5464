"""Draws the values that decide a segment's sizes, and that only the data knows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from netconv.base.arrays import Array
from netconv.base.errors import UnsupportedError
from netconv.runtime.coverage.cases import Cases
from netconv.runtime.coverage.columns import Column, ColumnProgram
from netconv.runtime.coverage.specializer import Specializer
from netconv.runtime.coverage.tensors import Outline, Scope
from netconv.runtime.plan.specialization import Specialization

LARGEST_DRAW = 1 << 16  # for an integer whose bound is not known
_NONE, _ALL = -1, -2


@dataclass
class Findings:
    """What all walks of one plan have learnt. A set of sizes has one for each dimension."""

    programs: dict[int, ColumnProgram] = field(default_factory=dict)  # by the id of a specialization or a refusal
    small_sizes: dict[Specialization, tuple[int, ...]] = field(default_factory=dict)  # that have reached each
    depends_on_data: bool = False
    unbounded: dict[str, None] = field(default_factory=dict)  # the tensors whose values decide sizes, and are no counts


class DataValues:
    """A count lies within its search's buffer. Of any other integer nothing is known, so likely values are tried."""

    def __init__(
        self,
        specializer: Specializer,
        findings: Findings,
        cases: Cases,
        segment: int,
        inputs: Mapping[str, Outline],
        scope: Scope,
    ) -> None:
        self._specializer, self._findings, self._cases = specializer, findings, cases
        self._segment, self._inputs, self._scope = segment, inputs, scope
        self._guessed: list[tuple[Outline, int]] = []  # each with the element's position

    @cached_property
    def _negative(self) -> Column:
        """Which guess is negative in each case: none, one or all. Every mix would need too many specializations."""
        return self._cases.one_of([_NONE, _NONE, _NONE, _NONE, _ALL, *[self._cases.draw(0, 7)] * 3])

    def draw(self, name: str, position: int) -> Column:
        tensor, shown = self._inputs[name], name.partition("\0")[0]
        self._findings.depends_on_data = True
        if (counted := self._specializer.counted.get(name)) and self._scope.get(counted):
            return self._cases.draw_data(0, self._inputs.get(counted, self._scope[counted][0]).shape[0])
        if tensor.dtype.kind == "b":
            return self._cases.draw(0, 1)
        if tensor.dtype.kind not in "iu":
            raise UnsupportedError(
                f"Layer {self._specializer.layers_of(self._segment, name)}: its sizes depend on the floats in "
                f"{shown!r}, so no plan can hold them all. Make that a constant, or run a Session of the model itself."
            )
        self._findings.unbounded[shown] = None
        self._guessed.append((tensor, position))
        return self._guess(tensor, len(self._guessed) - 1)

    def draw_again(self, refused: Array, accepted: Array) -> bool:
        """Gives the refused cases other guesses, and returns whether there are any.

        Half of them come from accepted cases, since some elements of a shape have only one value that fits.
        """
        if not self._guessed or not self._cases.is_sample or not refused.any():
            return False
        random = self._cases.random
        for number, (tensor, position) in enumerate(self._guessed):
            old, new = tensor.elements[position], self._guess(tensor, number)
            if accepted.any():
                new = np.where(random.random(refused.shape) < 0.5, random.choice(old[accepted], refused.shape), new)
            tensor.elements[position] = np.where(refused, new, old)
        return True

    def _guess(self, tensor: Outline, number: int) -> Column:
        """A small number, a size that is at hand, one below such a size, or any. A refusal's numbers are sizes too."""
        cases, found = self._cases, self._specializer.segments[self._segment]
        constants = (number for each in found.refusals for number in each.size_program.constants)
        named = {number for number in constants if type(number) is int and 0 < number < LARGEST_DRAW}
        sizes = [1, *sorted(named), *(extent for each in self._inputs.values() for extent in each.shape)]
        size = cases.one_of(sizes)
        small, below = cases.draw(0, 3), cases.draw(0, size)
        wide = cases.draw_data(0, LARGEST_DRAW)
        guess = cases.one_of([small, small, 1, size, size, below, below, wide, wide, wide])
        is_negative = (self._negative == number) | (self._negative == _ALL)
        if cases.are_optional:
            guess = np.where(is_negative, -np.maximum(cases.one_of([1, guess]), 1), guess)
        elif found.refusals and not found.specializations:  # a shape may need its -1
            guess = np.where(self._negative == number, -1, guess)
        limits = np.iinfo(tensor.dtype)
        guess = np.clip(guess, max(limits.min, -LARGEST_DRAW), min(limits.max, np.iinfo(np.int32).max))
        return guess if np.ndim(guess) else int(guess)
