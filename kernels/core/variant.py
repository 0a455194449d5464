"""The interface of a kernel variant: one way to solve one kind of problem."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Generic, Self, TypeVar

from netconv.kernels.core import fused_convs
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Conv, IntegerConv, IntegerMatMul, MatMul, Problem
from netconv.kernels.core.target import Family, Target
from netconv.kernels.core.templates import template_texts

Tile = tuple[int, ...]
ProblemT = TypeVar("ProblemT", bound=Problem)

_OF_INTEGERS: Mapping[type[Problem], type[Problem]] = {
    Conv: IntegerConv,
    MatMul: IntegerMatMul,
    fused_convs.GatedConv: fused_convs.IntegerGatedConv,
    fused_convs.ConvConv: fused_convs.IntegerConvConv,
    fused_convs.ConvConvConv: fused_convs.IntegerConvConvConv,
}


class Variant(ABC, Generic[ProblemT]):
    name: str
    templates: ClassVar[tuple[str, ...]]  # the templates that it launches, apart from copies of its operands
    solves: type[Problem]  # exactly this class, and none of its subclasses
    family: ClassVar[Family | None] = None  # None suits both
    is_fallback: ClassVar[bool] = False  # chosen only if every other variant refuses
    takes_float64: ClassVar[bool] = False
    # An outlier can spoil results, such as outputs whose windows do not hold it. The kernel reports that.
    fails_on_outliers: bool = False
    multiplies_half: bool = False

    @cached_property
    def version(self) -> str:
        """A short digest of the variant's templates, with the prelude and all that they include, and of its modules."""
        texts: dict[str, str] = {}
        for template in ("prelude", *self.templates):
            texts |= template_texts(f"{template}.cl")
        for cls in type(self).__mro__:
            if issubclass(cls, Variant):
                texts[cls.__module__] = Path(inspect.getfile(cls)).read_text(encoding="utf-8")
        return hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()[:12]

    def for_integers(self) -> Self:
        """Returns the variant that runs the same convolution or product on quantized operands."""
        twin = copy(self)
        twin.name = f"{self.name}_int8"
        twin.solves = _OF_INTEGERS[self.solves]
        return twin

    def in_half(self) -> Self:
        """Returns the variant that multiplies in half, where a large input can overflow a partial sum."""
        twin = copy(self)
        twin.name = f"{self.name}_half"
        twin.multiplies_half = twin.fails_on_outliers = True
        return twin

    def refusal(self, problem: ProblemT, target: Target) -> str | None:
        """Returns why the variant cannot take the problem, or None if it can."""
        return None

    def costs(self, problem: ProblemT, target: Target) -> Mapping[Tile, float]:
        """Estimates the cycles of each tile that the variant offers, on one core of a CPU or the whole of a GPU."""
        return {(): 0.0}

    @abstractmethod
    def launches(self, problem: ProblemT, target: Target, tile: Tile) -> list[Launch]:
        """Returns the launches in order. They may use new scratch views, and weights that are packed for them."""
