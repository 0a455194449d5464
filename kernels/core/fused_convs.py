"""Fused convolutions: layers that one kernel runs one after the other, so that the tensors between stay in cache."""

from dataclasses import dataclass, replace

from netconv.kernels.core.problems import Conv, Elementwise, IntegerConv, Pool, Problem, as_volume
from netconv.kernels.core.view import View


@dataclass(frozen=True)
class FusedConvs(Problem):
    """A convolution and a neighbouring layer, as one problem. The first one's output is never stored.

    With three layers, `second` is itself a FusedConvs.
    """

    first: Problem
    second: Problem

    @property
    def parts(self) -> list[Problem]:
        return [self.first, *(self.second.parts if isinstance(self.second, FusedConvs) else [self.second])]

    @property
    def flops(self) -> int:
        return self.first.flops + self.second.flops

    def stored_views(self) -> set[View]:
        inner = {part.output.view.storage for part in self.parts[:-1]}
        return {view for view in self.views() if view.storage not in inner}

    @staticmethod
    def of(first: Problem, *rest: Problem) -> "FusedConvs | None":
        """Joins consecutive problems, or returns None if no kind of fused convolutions fits them."""
        reader = rest[0]
        second = FusedConvs.of(*rest) if len(rest) > 1 else reader
        kind = _KINDS.get((type(first), type(second)))
        if second is None or kind is None or not isinstance(reader, Conv | Pool):
            return None
        if isinstance(first, Elementwise) and 2 < first.output.view.rank <= reader.x.rank:
            first = replace(first, output=first.output.map(as_volume))
        others = [view for part in rest for view in part.output.views]
        if not reader.x.same_elements(first.output.view) or any(view.storage is reader.x.storage for view in others):
            return None
        return kind(second.output, first, second)


@dataclass(frozen=True)
class GatedConv(FusedConvs):
    first: Elementwise  # with the axes of a Conv
    second: Conv


@dataclass(frozen=True)
class ConvConv(FusedConvs):
    first: Conv
    second: Conv


@dataclass(frozen=True)
class ConvConvConv(FusedConvs):
    first: Conv
    second: ConvConv


@dataclass(frozen=True)
class ConvPool(FusedConvs):
    first: Conv
    second: Pool


class IntegerGatedConv(GatedConv):
    """A gate that quantizes its result, before an IntegerConv."""


class IntegerConvConv(ConvConv):
    """Two IntegerConvs, of which the first quantizes its result."""


class IntegerConvConvConv(ConvConvConv):
    """Three such IntegerConvs."""


_KINDS: dict[tuple[type, type], type[FusedConvs]] = {
    (Elementwise, Conv): GatedConv,
    (Conv, Conv): ConvConv,
    (Conv, ConvConv): ConvConvConv,
    (Conv, Pool): ConvPool,
    (Elementwise, IntegerConv): IntegerGatedConv,
    (IntegerConv, IntegerConv): IntegerConvConv,
    (IntegerConv, IntegerConvConv): IntegerConvConvConv,
}
