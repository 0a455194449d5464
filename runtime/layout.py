"""Gives each tensor its view, inside an in-place Concat's output where the model says so."""

import itertools
from collections.abc import Collection, Sequence

from netconv.kernels.view import View
from netconv.model.binding import Binding, Origin, Tensor
from netconv.model.graph import Model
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
        self._starts: dict[str, list[int]] = {}  # of each Concat's inputs
        # Whichever producer comes first, a buffer that a convolution writes into is laid out for it.
        self._image_buffers = {
            self._enclosing(self._tensors[name])[-1]
            for group in model.layers()
            if group[0].op in _IMAGE_OPERATORS and (name := group[-1].outputs[0].name) in self._homes
        }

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
        *inner, root = self._enclosing(tensor)
        if root not in self._views:
            order = channels_last(len(root.shape)) if root in self._image_buffers else order
            self._views[root] = View.empty(root.shape, FLOAT16 if self._narrows(root) else root.dtype, order)
            self._views[root].storage.is_narrowed = self._narrows(root)
        view = self._views[root]
        for part in reversed(inner):
            home = self._homes[part.name]
            axis = home.concat.attrs["axis"]
            if home.concat.name not in self._starts:
                extents = (self._tensors[each.name].shape[axis] for each in home.concat.inputs)
                self._starts[home.concat.name] = [0, *itertools.accumulate(extents)]
            view = view.slice(axis, self._starts[home.concat.name][home.position], part.shape[axis])
        self._views[tensor] = view
        return view

    def _narrows(self, tensor: Tensor) -> bool:
        return tensor.dtype == FLOAT32 and tensor.name in self._half and self._tensors[tensor.name] is tensor

    def _enclosing(self, tensor: Tensor) -> list[Tensor]:
        """The tensor, the Concat output that it lies in, the one that that lies in, and so on."""
        chain = [tensor]
        while home := self._homes.get(chain[-1].name):
            chain.append(self._tensors[home.concat.outputs[0].name])
        return chain
