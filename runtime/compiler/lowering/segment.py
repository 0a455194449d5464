"""Lowers one segment: its inputs, its layers, and the outputs that it leaves."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from netconv.analysis.bound import Binding, BoundTensor
from netconv.analysis.states import unchanged_marks
from netconv.ir.graph import Model
from netconv.ir.sizes.size import found_equal
from netconv.ir.types import INT32, UINT8, Array, DType, Shape
from netconv.kernels.core.formula import literal, term
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.builder import Builder
from netconv.runtime.compiler.lowering.layers import KernelObstacle, LayerLowerer, LayerWork
from netconv.runtime.compiler.lowering.layout import Layout
from netconv.runtime.compiler.lowering.state_layout import StateViews, place_states


@dataclass(frozen=True)
class Work:
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]  # dense, or constant
    layers: Sequence[LayerWork]
    states: Mapping[str, StateViews] = field(default_factory=dict)  # they are in neither the inputs nor the outputs
    # A segment that is not the whole model has these for inputs and outputs, which stay on the device.
    lent: Mapping[str, View] = field(default_factory=dict)
    kept: Mapping[str, "Kept"] = field(default_factory=dict)


class Kept(NamedTuple):
    view: View  # it fills a storage of its own, unless the host has its contents
    order: Shape = ()  # of its axes in memory; empty for C's


@dataclass(frozen=True)
class Probe:
    """Copies layers' results out as they are computed. The layers themselves run exactly as they would without."""

    watched: Collection[str] = ()
    # Then overwrites them with these, so that no layer inherits another's error.
    replacements: Mapping[str, Array] = field(default_factory=dict)
    in_every_turn: bool = False  # of a loop, and not in its first alone


NO_PROBE = Probe()


def lower_model(
    model: Model,
    binding: Binding,
    kernel_obstacle: KernelObstacle,
    half: Collection[str] = (),
    probe: Probe = NO_PROBE,
    states: Mapping[str, str] | None = None,
    quantized_type: Callable[[], DType] = lambda: UINT8,
) -> Work:
    """With a probe, the outputs are the watched tensors that are computed on the device."""
    return _Lowerer(model, binding, kernel_obstacle, Layout(model, binding, half, quantized_type)).run(
        probe, states or {}
    )


class _Lowerer:
    def __init__(self, model: Model, binding: Binding, kernel_obstacle: KernelObstacle, layout: Layout) -> None:
        self._model = model
        self._binding = binding
        self._layout = layout
        self._layers = LayerLowerer(model, binding, kernel_obstacle, layout)

    def run(self, probe: Probe, pairs: Mapping[str, str]) -> Work:
        segment, tensors = self._binding.segment, self._binding.tensors
        capacities = place_states(self._layout, self._binding, pairs)
        for tensor in () if segment.is_whole else map(tensors.__getitem__, segment.inputs):
            self._layout.reserve(tensor, View.empty(tensor.shape, tensor.dtype, tensor.order))
        inputs = {name: self._layout.allocate(tensors[name]) for name in segment.inputs}
        layers: list[LayerWork] = []
        outputs: dict[str, View] = {}
        for part, work in self._layers.lower_groups():
            layers += work
            for name, tensor in part[-1].results.items():
                if name in probe.watched and name not in outputs and self._layout.has(tensor):
                    is_written = part[-1].op == "Concat" or any(layer.problems for layer in work)
                    replacement = probe.replacements.get(name) if is_written else None
                    outputs[name], copies = self._tap(name, tensor, replacement)
                    layers.append(copies)
        if not segment.is_whole:
            return Work({}, outputs, layers, lent=inputs, kept=self._kept(inputs, layers))
        if probe.watched:
            return Work(inputs, outputs, layers)
        states, taken = {}, {view.storage for view in inputs.values()}
        taken |= {self._layout.view(tensors[name]).storage for name in segment.outputs if name not in pairs.values()}
        unchanged = unchanged_marks(self._model, pairs) if any(tensors[n].is_constant for n in pairs.values()) else {}
        for name, output in pairs.items():
            before, after = inputs.pop(name), self._layout.view(tensors[output])
            if tensors[output].is_constant and after.shape in unchanged.get(name, ()):
                after = before
            elif not _continues(after, before) and not (_fills(after) and after.storage not in taken):
                after = self._dense_copy(output, layers)
            taken.add(after.storage)
            states[name] = StateViews(before, after, capacities[name])
        for name in (name for name in segment.outputs if name not in pairs.values()):
            view = self._layout.view(tensors[name])
            is_ready = view.dtype == tensors[name].dtype and (view.is_constant or view.is_dense or not view.size)
            outputs[name] = view if is_ready else self._dense_copy(name, layers)
        return Work(inputs, outputs, layers, states)

    def _kept(self, inputs: Mapping[str, View], layers: list[LayerWork]) -> dict[str, Kept]:
        segment, tensors = self._binding.segment, self._binding.tensors
        kept = {name: Kept(View.empty(tensors[name].shape, tensors[name].dtype)) for name in segment.measured}
        taken = {view.storage for view in inputs.values()}
        for name in segment.outputs:
            view = self._layout.view(tensors[name])
            plain = tuple(range(view.rank))
            order = plain if name in segment.dense or view.storage.contents else view.order
            fills = (
                view.storage not in taken and found_equal(view.size, view.storage.size) and found_equal(view.offset, 0)
            )
            is_ready = view.storage.contents is not None or (fills and view.permute(order).is_dense)
            if not is_ready or view.dtype != tensors[name].dtype:
                view = self._dense_copy(name, layers, order)
            kept[name] = Kept(view, () if order == plain else order)
            taken.add(view.storage)
        return kept

    def _dense_copy(self, output: str, layers: list[LayerWork], order: Sequence[int] | None = None) -> View:
        tensor, builder = self._binding.tensors[output], Builder(self._layout)
        dense = View.empty(tensor.shape, tensor.dtype, order)
        builder.copy(self._layout.view(tensor), dense)
        reason = "brings the output into the host's layout" if order is None else "stores it for a later segment"
        name = f"{output.partition(chr(0))[0]} (output)"
        layers.append(LayerWork(name, "Copy", "EXECUTED", reason, builder.problems, names=[name]))
        return dense

    def _tap(self, name: str, tensor: BoundTensor, replacement: Array | None) -> tuple[View, LayerWork]:
        builder = Builder(self._layout)
        view, copy = self._layout.view(tensor), View.empty(tensor.shape, tensor.dtype)
        offset = self._layout.quantized_offset(tensor)
        builder.copy(term("{0} - {1}", view, literal(offset, INT32), dtype=INT32) if offset else view, copy)
        if replacement is not None and (replacement.shape, replacement.dtype) == (tensor.shape, tensor.dtype):
            builder.copy(
                View.constant((replacement.astype(INT32) + offset).astype(UINT8) if offset else replacement), view
            )
        label = f"{name} (probe)"
        return copy, LayerWork(label, "Copy", "EXECUTED", problems=builder.problems, names=[label])


def _continues(after: View, before: View) -> bool:
    """It is the same view, or the same but longer."""
    if after.storage is not before.storage or after.rank != before.rank:
        return False
    is_longer = all(new >= old for new, old in zip(after.shape, before.shape, strict=True))
    return is_longer and replace(after, shape=before.shape) == before


def _fills(view: View) -> bool:
    """It is all of a computed storage, in the host's layout and type."""
    storage = view.storage
    return not (storage.contents or storage.is_narrowed) and found_equal(view.size, storage.size) and view.is_dense
