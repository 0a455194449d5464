"""Gives each tensor its view, inside an in-place Concat's output where the model says so."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from netconv.analysis.bound import Binding, BoundTensor, Origin
from netconv.ir.graph import Model
from netconv.ir.half import half_values
from netconv.ir.placement import Home
from netconv.ir.types import FLOAT16, FLOAT32, INT8, UINT8, DType, Shape
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import View
from netconv.kernels.gemm.operands import input_type
from netconv.runtime.compiler.lowering.quantized import QuantizedValues
from netconv.runtime.compiler.lowering.quantized_storage import unsigned_storable_tensors
from netconv.runtime.compiler.lowering.rearranging import IMAGE_OPERATORS, Rearrangements


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def host_view(tensor: BoundTensor) -> View:
    """The value that the host has of a tensor."""
    if tensor.evaluated and tensor.evaluated.sizes is not None:
        return View.of_sizes(tensor.evaluated.sizes, tensor.dtype)
    view = View.deferred(tensor.shape, tensor.dtype, lambda: np.asarray(tensor.value, tensor.dtype))
    view.storage.key = tensor.name if tensor.origin == Origin.WEIGHTS else None
    view.storage.origin = tensor.weights
    return view


def _half_view(tensor: BoundTensor) -> View:
    """A float32 constant as half. If the model stores it so, nothing is lost, and its packed form can replace that."""
    view = host_view(tensor)
    view = view.derive("half", view.shape, lambda values: values, FLOAT16)
    if (weights := tensor.weights) and half_values(weights) is not None:
        view.storage.origin = weights
        view.storage.contents = lambda: weights.values.astype(FLOAT16) if (h := half_values(weights)) is None else h
    return view


class Layout:
    def __init__(self, model: Model, binding: Binding, half: Collection[str], target: Target) -> None:
        self.target = target
        self._half = half
        self._unsigned = unsigned_storable_tensors(binding)
        self.quantized: dict[BoundTensor, QuantizedValues] = {}  # of floats that their readers dequantize themselves
        self.rearrangements = Rearrangements(binding, model.placement)
        self._tables = binding.tables
        self._homes = model.placement.homes
        self._tensors = binding.tensors
        self._inputs = {binding.tensors[name] for name in binding.segment.inputs}
        self._outputs = set(binding.segment.outputs)
        self._views: dict[BoundTensor, View] = {}
        self._places: dict[BoundTensor, View] = {}  # also of Concat outputs that are not computed yet
        self._starts: dict[str, list[int]] = {}  # of each Concat's inputs
        # Whichever producer comes first, a buffer that a convolution writes into is laid out for it.
        self._image_buffers = model.placement.enclosing(
            group[-1].outputs[0] for group in binding.segment.groups if any(o.op in IMAGE_OPERATORS for o in group)
        )

    def view(self, tensor: BoundTensor) -> View:
        if tensor not in self._views and tensor.is_constant:
            if tensor.name in self._tables.transposed and tensor.producer and (source := tensor.producer.inputs[0]):
                return self.view(source).permute((1, 0))
            view = _half_view(tensor) if self._narrows(tensor) else host_view(tensor)
            view.storage.is_looked_up = tensor.name in self._tables.looked_up
            view.storage.is_multiplied = tensor.name in self._tables.multiplied
            return view
        return self._views[tensor]

    def has(self, tensor: BoundTensor) -> bool:
        return tensor in self._views

    def define(self, tensor: BoundTensor, view: View) -> None:
        assert (view.shape, view.dtype.kind) == (tensor.shape, self._stored_type(tensor).kind)
        self._views[tensor] = view

    def reserve(self, tensor: BoundTensor, view: View) -> None:
        """Decides where a tensor will lie."""
        self._places[tensor] = view

    def allocate(self, tensor: BoundTensor, order: Sequence[int] | None = None) -> View:
        inner = []
        outer = tensor
        while outer not in self._places and (home := self._home(outer)):
            inner.append((outer, home))
            outer = self._tensors[home.concat.outputs[0].name]
        if outer not in self._places:
            order = channels_last(len(outer.shape)) if outer.name in self._image_buffers else order
            order = None if self._is_cache(outer) else order
            self._places[outer] = View.empty(outer.shape, self._stored_type(outer), order)
            self._places[outer].storage.is_narrowed = self._narrows(outer)
        view = self._places[outer]
        for part, home in reversed(inner):
            axis = home.concat.attrs["axis"]
            view = self._places[part] = view.slice(axis, self._start(home), part.shape[axis])
        self._views[tensor] = view
        return view

    def quantized_offset(self, tensor: BoundTensor) -> int:
        """Returns what storing adds to each element, so that signed quantized values become unsigned."""
        return 128 if tensor.dtype == INT8 and tensor in self._unsigned else 0

    def _stored_type(self, tensor: BoundTensor) -> DType:
        if tensor in self._unsigned:
            return input_type(self.target) if self._unsigned[tensor] else UINT8
        return FLOAT16 if self._narrows(tensor) else tensor.dtype

    def _home(self, tensor: BoundTensor) -> Home | None:
        """Returns the tensor's place in a Concat's output. Only a Concat of the same segment takes inputs in place."""
        home = self._homes.get(tensor.name)
        whole = home and self._tensors.get(home.concat.outputs[0].name)
        return home if whole and whole.producer else None

    def _is_cache(self, tensor: BoundTensor) -> bool:
        """Whether the tensor is an output that appends to an input. Both keep the host's layout."""
        step = tensor.producer
        continues = step is not None and step.op == "Concat" and step.inputs[0] in self._inputs
        return continues and tensor.name in self._outputs

    def _start(self, home: Home) -> int:
        concat = home.concat
        if concat.name not in self._starts:
            extents = (self._tensors[part.name].shape[concat.attrs["axis"]] for part in concat.inputs)
            self._starts[concat.name] = [0, *itertools.accumulate(extents)]
        return self._starts[concat.name][home.position]

    def _narrows(self, tensor: BoundTensor) -> bool:
        return tensor.dtype == FLOAT32 and tensor.name in self._half and self._tensors[tensor.name] is tensor
