"""Lowers one segment: its inputs, its layers, and the outputs that it leaves."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from netconv.analysis.bound import Binding, BoundTensor
from netconv.ir.graph import Model
from netconv.ir.sizes.size import found_equal, varies
from netconv.ir.types import FLOAT16, FLOAT32, INT32, UINT8, Array, Shape
from netconv.kernels.core.formula import literal, term
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import Storage, View
from netconv.runtime.compiler.lowering.builder import Builder
from netconv.runtime.compiler.lowering.layers import KernelObstacle, LayerLowerer, LayerWork
from netconv.runtime.compiler.lowering.layout import Layout
from netconv.runtime.compiler.lowering.state_layout import place_states
from netconv.runtime.plan.specialization import Destination


class OutputView(NamedTuple):
    """Where a segment leaves one of its outputs. The view has no gaps, unless it continues an input."""

    view: View
    destination: Destination = Destination.HOST
    has_own_storage: bool = False  # it fills its storage, which the executor then provides
    aliases: str | None = None  # the input that it is, or that it has appended to
    order: Shape = ()  # of its axes in memory; empty for C order


@dataclass(frozen=True)
class Work:
    inputs: Mapping[str, View]
    outputs: Sequence[tuple[str, OutputView]]
    layers: Sequence[LayerWork]
    capacities: Mapping[str, Shape]  # of the inputs that lie in a larger buffer
    appended: Collection[str]  # the states that grow in place
    storage_reasons: Mapping[Storage, str]  # why a layer's result is not stored in its declared type


@dataclass(frozen=True)
class Probe:
    """Copies layers' results out as they are computed.

    The layers run exactly as they would without, unless it watches quantized values between the heads of a group.
    """

    watched: Collection[str] = ()
    # Then overwrites them with these, so that no layer inherits another's error.
    replacements: Mapping[str, Array] = field(default_factory=dict)
    in_every_iteration: bool = False  # of a loop, and not in its first alone


NO_PROBE = Probe()
_ANY_TARGET = Target("gpu", lanes=4, cores=1)  # for callers that launch nothing


def lower_segment(
    model: Model,
    binding: Binding,
    kernel_obstacle: KernelObstacle,
    half: Collection[str] = (),
    probe: Probe = NO_PROBE,
    capacities: Mapping[str, Shape] | None = None,
    target: Target = _ANY_TARGET,
) -> Work:
    """`capacities` has the inputs that arrive in a larger buffer, as a state that grows in place does."""
    layout = Layout(model, binding, half, target)
    return _SegmentLowerer(model, binding, kernel_obstacle, layout).run(probe, capacities or {})


class _SegmentLowerer:
    def __init__(self, model: Model, binding: Binding, kernel_obstacle: KernelObstacle, layout: Layout) -> None:
        self._segment, self._tensors, self._binding = binding.segment, binding.tensors, binding
        self._layout = layout
        self._lowerer = LayerLowerer(model, binding, kernel_obstacle, layout)
        self._layers: list[LayerWork] = []

    def run(self, probe: Probe, capacities: Mapping[str, Shape]) -> Work:
        for name in self._segment.inputs:
            self._layout.reserve(self._tensors[name], _input_view(self._tensors[name], capacities.get(name)))
        appended = place_states(self._layout, self._binding)
        inputs = {name: self._layout.allocate(self._tensors[name]) for name in self._segment.inputs}
        probes: dict[str, OutputView] = {}
        storage_reasons = {}
        for group, work in self._lowerer.lower_groups(probe.watched):
            self._layers += work
            for name, tensor in group[-1].results.items():
                if not self._layout.has(tensor):
                    continue
                if (view := self._layout.view(tensor)).dtype != tensor.dtype:
                    storage_reasons[view.storage] = _storage_reason(tensor, view)
                if name in probe.watched and name not in probes:
                    is_written = group[-1].op == "Concat" or any(layer.problems for layer in work)
                    probes[name] = self._tap(name, tensor, probe.replacements.get(name) if is_written else None)
        outputs = [*self._outputs(inputs).items(), *probes.items()]
        return Work(inputs, outputs, self._layers, {**capacities, **appended}, appended.keys(), storage_reasons)

    def _outputs(self, inputs: Mapping[str, View]) -> dict[str, OutputView]:
        results = {}
        for name in self._segment.measured:
            tensor = self._tensors[name]
            results[name] = OutputView(View.empty(tensor.shape, tensor.dtype), Destination.NOWHERE)
        input_names = {view.storage: name for name, view in inputs.items()}
        taken = set(input_names)  # the storages that no further output can have as its own
        for name in self._segment.outputs:
            if name not in self._segment.to_host:
                results[name] = self._on_device(name, inputs, input_names, taken)
                taken.add(results[name].view.storage)
        views = {name: self._for_host(name) for name in self._segment.outputs if name in self._segment.to_host}
        sharers = Counter(view.storage for view in views.values())
        for name, view in views.items():
            is_alone = view.storage not in taken and sharers[view.storage] == 1 and view.storage.contents is None
            results[name] = OutputView(view, has_own_storage=is_alone and _fills_storage(view))
        return results

    def _for_host(self, name: str) -> View:
        tensor = self._tensors[name]
        view = self._layout.view(tensor)
        if view.dtype != tensor.dtype:
            return self._dense_copy(name)
        return _as_known(view) or (view if view.is_dense or not view.size else self._dense_copy(name))

    def _on_device(
        self, name: str, inputs: Mapping[str, View], input_names: Mapping[Storage, str], taken: Collection[Storage]
    ) -> OutputView:
        tensor = self._tensors[name]
        view = self._layout.view(tensor)
        c_order = tuple(range(view.rank))
        needs_c_order = name in self._segment.dense or view.storage.contents is not None
        order = c_order if needs_c_order else view.order
        if view.dtype == tensor.dtype:
            if known := _as_known(view):
                return OutputView(known, Destination.DEVICE)
            source = input_names.get(view.storage)
            if source and _continues(view, inputs[source]) and not (needs_c_order and self._tensors[source].order):
                return OutputView(view, Destination.DEVICE, aliases=source)
        is_free = view.storage not in taken and view.storage.contents is None and view.dtype == tensor.dtype
        if not (is_free and _fills_storage(view) and view.permute(order).is_dense):
            view = self._dense_copy(name, order)
        return OutputView(view, Destination.DEVICE, has_own_storage=True, order=() if order == c_order else order)

    def _dense_copy(self, output: str, order: Sequence[int] | None = None) -> View:
        tensor, builder = self._tensors[output], Builder(self._layout)
        dense = View.empty(tensor.shape, tensor.dtype, order)
        builder.copy(self._layout.view(tensor), dense)
        if output in self._segment.to_host:
            reason = "brings the output into the host's layout"
        else:
            reason = "stores it for a later segment or run"
        name = f"{output.partition(chr(0))[0]} (output)"
        self._layers.append(LayerWork(name, "Copy", "EXECUTED", reason, builder.problems, names=[name]))
        return dense

    def _tap(self, name: str, tensor: BoundTensor, replacement: Array | None) -> OutputView:
        builder = Builder(self._layout)
        view, copy = self._layout.view(tensor), View.empty(tensor.shape, tensor.dtype)
        offset = self._layout.quantized_offset(tensor)
        builder.copy(term("{0} - {1}", view, literal(offset, INT32), dtype=INT32) if offset else view, copy)
        if replacement is not None and (replacement.dtype, tensor.dtype) == (FLOAT16, FLOAT32):
            replacement = replacement.astype(FLOAT32)  # the source has this layer in float16
        if replacement is not None and (replacement.shape, replacement.dtype) == (tensor.shape, tensor.dtype):
            builder.copy(
                View.constant((replacement.astype(INT32) + offset).astype(UINT8) if offset else replacement), view
            )
        label = f"{name} (probe)"
        self._layers.append(LayerWork(label, "Copy", "EXECUTED", problems=builder.problems, names=[label]))
        return OutputView(copy, Destination.PROBE)


def _input_view(tensor: BoundTensor, capacity: Shape | None) -> View:
    if capacity is None:
        return View.empty(tensor.shape, tensor.dtype, tensor.order)
    return replace(View.empty(capacity, tensor.dtype), shape=tensor.shape)


def _as_known(view: View) -> View | None:
    """Returns a view from which the host can take the values without a launch, if there is one."""
    if view.storage.contents is None:
        return None
    if view.is_dense:
        return view
    if view.is_constant and not any(map(varies, view.shape)):
        return view.derive("dense", view.shape, lambda values: values, view.dtype)
    return None


def _continues(after: View, before: View) -> bool:
    """Whether `after` is the same view as `before`, or the same but longer."""
    if after.storage is not before.storage or after.rank != before.rank:
        return False
    if replace(after, shape=before.shape) != before:
        return False
    return all(new >= old for new, old in zip(after.shape, before.shape, strict=True))


def _fills_storage(view: View) -> bool:
    return found_equal(view.size, view.storage.size) and found_equal(view.offset, 0)


def _storage_reason(tensor: BoundTensor, view: View) -> str:
    if view.storage.is_narrowed:
        return f"--precision fp16 stores its {tensor.dtype} as half"
    if view.dtype == FLOAT16:
        return "it is read where it lies as float16"
    return f"its {tensor.dtype} is stored in the type that the device multiplies"
