"""Gives each tensor its view, inside an in-place Concat's output where the model says so."""

import itertools
from collections.abc import Collection, Sequence

from netconv.kernels.core.view import View
from netconv.model.binding import Binding, Origin, Tensor
from netconv.model.graph import Model
from netconv.model.placement import Home
from netconv.model.types import FLOAT16, FLOAT32, Shape

_IMAGE_OPERATORS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool")


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


class Layout:
    def __init__(self, model: Model, binding: Binding, half: Collection[str]) -> None:
        self._half = half
        self._homes = model.placement.homes
        self._tensors = binding.tensors
        self._views: dict[Tensor, View] = {}
        self._places: dict[Tensor, View] = {}  # also of Concat outputs that are not computed yet
        self._starts: dict[str, list[int]] = {}  # of each Concat's inputs
        # Whichever producer comes first, a buffer that a convolution writes into is laid out for it.
        self._image_buffers = model.placement.enclosing(
            group[-1].outputs[0].name for group in model.layers() if group[0].op in _IMAGE_OPERATORS
        )

    def view(self, tensor: Tensor) -> View:
        if tensor not in self._views and tensor.is_constant:
            assert tensor.value is not None
            view = View.constant(tensor.value, key=tensor.name if tensor.origin == Origin.WEIGHTS else None)
            return view.derive("half", view.shape, lambda values: values, FLOAT16) if self._narrows(tensor) else view
        return self._views[tensor]

    def has(self, tensor: Tensor) -> bool:
        return tensor in self._views

    def define(self, tensor: Tensor, view: View) -> None:
        assert (view.shape, view.dtype.kind) == (tensor.shape, tensor.dtype.kind)
        self._views[tensor] = view

    def allocate(self, tensor: Tensor, order: Sequence[int] | None = None) -> View:
        inner, outer = [], tensor
        while outer not in self._places and (home := self._homes.get(outer.name)):
            inner.append((outer, home))
            outer = self._tensors[home.concat.outputs[0].name]
        if outer not in self._places:
            order = channels_last(len(outer.shape)) if outer.name in self._image_buffers else order
            self._places[outer] = View.empty(outer.shape, FLOAT16 if self._narrows(outer) else outer.dtype, order)
            self._places[outer].storage.is_narrowed = self._narrows(outer)
        view = self._places[outer]
        for part, home in reversed(inner):
            axis = home.concat.attrs["axis"]
            view = self._places[part] = view.slice(axis, self._start(home), part.shape[axis])
        self._views[tensor] = view
        return view

    def _start(self, home: Home) -> int:
        concat = home.concat
        if concat.name not in self._starts:
            extents = (self._tensors[part.name].shape[concat.attrs["axis"]] for part in concat.inputs)
            self._starts[concat.name] = [0, *itertools.accumulate(extents)]
        return self._starts[concat.name][home.position]

    def _narrows(self, tensor: Tensor) -> bool:
        return tensor.dtype == FLOAT32 and tensor.name in self._half and self._tensors[tensor.name] is tensor
