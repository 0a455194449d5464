"""What a kernel variant states about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from typing import ClassVar, Generic, Self, TypeVar

from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Conv, IntegerConv, IntegerMatMul, Problem
from netconv.kernels.core.target import Family, Target

Tile = tuple[int, ...]
ProblemT = TypeVar("ProblemT", bound=Problem)


class Variant(ABC, Generic[ProblemT]):
    name: str
    solves: type[Problem]  # and none of its subclasses
    family: ClassVar[Family | None] = None  # None suits both
    is_fallback: ClassVar[bool] = False  # chosen only if every other variant refuses
    takes_float64: ClassVar[bool] = False
    mixes_pixels: ClassVar[bool] = False  # so that a float's rounding error reaches outputs outside its windows

    def for_integers(self) -> Self:
        """The same convolution or product on quantized operands."""
        twin = copy(self)
        twin.name, twin.solves = f"{self.name}_int8", IntegerConv if self.solves is Conv else IntegerMatMul
        return twin

    def refusal(self, problem: ProblemT, target: Target) -> str | None:
        """Why the variant cannot take the problem, or None if it can."""
        return None

    def costs(self, problem: ProblemT, target: Target) -> Mapping[Tile, float]:
        """Estimated cycles, on one core of a CPU or the whole of a GPU, for each tile that the variant offers."""
        return {(): 0.0}

    @abstractmethod
    def launches(self, problem: ProblemT, target: Target, tile: Tile) -> list[Launch]:
        """The launches in order. They may create scratch views, and derive packed weights."""
