"""Makes one copy of a run of Reshapes and Transposes, in the layout that its readers want.

A Reshape that no strides can express has to copy. If its result is only transposed and reshaped again, the copy is
postponed to the last Reshape of the run.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from netconv.analysis.bound import Binding, BoundTensor, Step
from netconv.ir.ops.quantization import RESCALING
from netconv.ir.ops.table import ELEMENTWISE
from netconv.ir.placement import Placement
from netconv.ir.sizes.size import found_equal, size_hint
from netconv.ir.types import Shape
from netconv.kernels.core.formula import Expression, operands, substitute
from netconv.kernels.core.view import View, merge_axes

IMAGE_OPERATORS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool", "QLinearConv")
_KEEP_LAYOUT = ELEMENTWISE | {*RESCALING, "Concat", "Identity", "Pad", "Resize", "Slice", "Split"}


@dataclass(frozen=True)
class Elements:
    """A tensor's elements where they lie. The views of `value` list them in C order, but may have another shape."""

    value: Expression

    @property
    def shape(self) -> Shape:
        return operands(self.value)[0].shape

    def split_for(self, shape: Shape) -> tuple[Self, list[range]] | None:
        """Regroups the views' axes so that each axis of `shape` is a run of them, and returns those runs too."""
        views = operands(self.value)
        merged = merge_axes(views)
        if (factors := _factors(shape, merged[0].shape)) is None:
            return None
        split = [view.reshape(tuple(itertools.chain(*factors))) for view in merged]
        ends = itertools.accumulate(map(len, factors), initial=0)
        return self._with_views(split), list(itertools.starmap(range, itertools.pairwise(ends)))

    def transposed(self, shape: Shape, axes: Sequence[int]) -> Self | None:
        """Returns the elements of a tensor of this shape with its axes permuted, or None if they would have to move."""
        if (split := self.split_for(shape)) is None:
            return None
        elements, runs = split
        order = [factor for axis in axes for factor in runs[axis]]
        return elements._with_views([view.permute(order) for view in operands(elements.value)])

    def _with_views(self, views: Sequence[View]) -> Self:
        return type(self)(substitute(self.value, dict(zip(operands(self.value), views, strict=True))))


def _factors(shape: Shape, other: Shape) -> list[list[int]] | None:
    """Splits each extent into factors that never straddle two axes of another shape of the same size, if it can."""
    left = list(other)
    factors: list[list[int]] = [[] for _ in shape]
    for extent, own in zip(reversed(shape), reversed(factors), strict=True):
        while extent > 1:
            if left[-1] == 1:
                left.pop()
            factor, multiple = sorted((extent, left[-1]), key=size_hint)
            if size_hint(multiple) % size_hint(factor) or multiple % factor:  # giving up needs no guard
                return None
            own.insert(0, factor)
            extent //= factor
            left[-1] //= factor
    return factors


class Rearrangements:
    """What a segment's later steps do with each tensor, and the copies that have been postponed for them."""

    def __init__(self, binding: Binding, placement: Placement) -> None:
        self._in_place = placement.copied
        self.postponed: dict[BoundTensor, Elements] = {}
        self.next_step: dict[BoundTensor, Step] = {}  # of the tensors whose copy may be postponed
        self.read_as_images: set[BoundTensor] = set()
        readers: dict[BoundTensor, list[Step | None]] = defaultdict(list)  # None needs the tensor as a view
        for name in binding.segment.outputs:
            readers[binding.tensors[name]].append(None)
        for group in reversed(binding.groups):
            steps = [step for _, steps in group for step in steps]
            is_alone = len(steps) == 1  # a fused group's lowering asks for views, and may be discarded
            for step in reversed(steps):
                results = [tensor for tensor in step.outputs if tensor and not tensor.is_constant]
                for tensor in results if is_alone else ():
                    self._note_only_reader(tensor, readers[tensor])
                for tensor in filter(None, step.inputs if results else ()):
                    readers[tensor].append(step if is_alone else None)
                self.read_as_images.update(self._images_read_by(step))

    def shuffles(self, concat: Step, split: Shape) -> bool:
        """Tells whether an in-place Concat's result is only `split` into its inputs again, and then rearranged."""
        reshape = self.next_step.get(concat.result)
        if reshape is None or reshape.result not in self.next_step or concat.operation.name not in self._in_place:
            return False
        return len(reshape.result.shape) == len(split) and all(map(found_equal, reshape.result.shape, split))

    def _note_only_reader(self, tensor: BoundTensor, readers: Sequence[Step | None]) -> None:
        step = readers[0] if len(readers) == 1 else None
        if step is None or step.inputs[0] is not tensor:
            return
        if step.op in ("Flatten", "Reshape") or (step.op == "Transpose" and step.result in self.next_step):
            self.next_step[tensor] = step

    def _images_read_by(self, step: Step) -> list[BoundTensor]:
        if step.op in IMAGE_OPERATORS:
            return step.data_inputs()[:1]
        ranks = [len(tensor.shape) for tensor in step.outputs if tensor and tensor in self.read_as_images]
        return [tensor for tensor in step.data_inputs() if len(tensor.shape) in ranks and step.op in _KEEP_LAYOUT]
