"""The geometry of a sliding window, as convolutions and pools declare it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from netconv.ir.sizes.size import is_less, maximum
from netconv.ir.types import Shape


@dataclass(frozen=True)
class Window:
    size: Shape
    strides: Shape
    dilations: Shape
    pads_before: Shape
    pads_after: Shape

    @classmethod
    def from_attributes(cls, attrs: Mapping[str, Any], size: Sequence[int], image: Sequence[int]) -> Self:
        rank = len(size)
        strides = tuple(attrs.get("strides") or [1] * rank)
        dilations = tuple(attrs.get("dilations") or [1] * rank)
        mode = attrs.get("auto_pad", "NOTSET")
        pads = attrs.get("pads") or [0] * 2 * rank
        before, after = tuple(pads[:rank]), tuple(pads[rank:])
        if mode.startswith("SAME"):
            totals = [
                _same_padding(extent, (taps - 1) * dilation + 1, stride) if stride > 1 else (taps - 1) * dilation
                for extent, taps, stride, dilation in zip(image, size, strides, dilations, strict=True)
            ]
            before, after = split_padding(totals, mode)
        return cls(tuple(size), strides, dilations, before, after)

    @classmethod
    def of_transposed(cls, attrs: Mapping[str, Any], size: Shape, image: Shape, output: Shape) -> Self:
        """Returns the window of a ConvTranspose, whose padding is cut from the output."""
        mode = attrs.get("auto_pad", "NOTSET")
        window = cls.from_attributes(attrs, size, image)
        if not mode.startswith("SAME") and not attrs.get("output_shape"):
            return window
        extras = attrs.get("output_padding") or [0] * len(size)
        axes = zip(image, size, window.strides, window.dilations, extras, output, strict=True)
        totals = [max(0, (n - 1) * stride + (k - 1) * gap + 1 + extra - out) for n, k, stride, gap, extra, out in axes]
        return cls(size, window.strides, window.dilations, *split_padding(totals, mode))

    def span(self, axis: int, outputs: int) -> int:
        """Returns how far so many neighbouring outputs read along an axis, padding included."""
        return (outputs - 1) * self.strides[axis] + (self.size[axis] - 1) * self.dilations[axis] + 1

    def positions(self, axis: int, extent: int, *, rounds_up: bool = False) -> int:
        """Counts the windows that fit along an axis. Rounding up adds none that would start in the padding."""
        before, stride = self.pads_before[axis], self.strides[axis]
        slack = before + extent + self.pads_after[axis] - self.span(axis, 1)
        if not rounds_up:
            return slack // stride + 1
        return _positions_rounding_up(slack, stride, before + extent)

    def with_rank(self, rank: int) -> Self:
        """Returns the same window, after leading axes of extent 1."""
        ones, zeros = (1,) * (rank - len(self.size)), (0,) * (rank - len(self.size))
        return type(self)(
            ones + self.size,
            ones + self.strides,
            ones + self.dilations,
            zeros + self.pads_before,
            zeros + self.pads_after,
        )


def _same_padding(extent: int, span: int, stride: int) -> int:
    return maximum(0, (-(-extent // stride) - 1) * stride + span - extent)


def _positions_rounding_up(slack: int, stride: int, end: int) -> int:
    count = -(-slack // stride) + 1
    return count - 1 + is_less((count - 1) * stride, end)


def split_padding(totals: Sequence[int], mode: str) -> tuple[Shape, Shape]:
    """Splits each axis's padding into before and after. SAME_UPPER puts the odd element after."""
    smaller = tuple(total // 2 for total in totals)
    larger = tuple(total - total // 2 for total in totals)
    return (smaller, larger) if mode == "SAME_UPPER" else (larger, smaller)
