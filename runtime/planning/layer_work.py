"""Lowers a bound model to problems, layer by layer. It follows the model's plan, and fuses nothing itself."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

from netconv.kernels.core.formula import literal, term
from netconv.kernels.core.pairs import Pair
from netconv.kernels.core.problems import Attention, Problem
from netconv.kernels.core.view import ShapeError, View
from netconv.model.bound import Binding, Step, Tensor
from netconv.model.errors import UnsupportedError
from netconv.model.graph import Model, chain_kind, head_of
from netconv.model.operation import Operation
from netconv.model.sizes.size import found_equal, is_found_empty
from netconv.model.states import unchanged_marks
from netconv.model.types import FLOAT64, INT32, UINT8, Array, DType, Shape
from netconv.runtime.lowering.builder import Builder
from netconv.runtime.lowering.layout import Layout
from netconv.runtime.lowering.quantization import codes_of
from netconv.runtime.lowering.table import LOWERINGS, NARROWING, takes_type
from netconv.runtime.planning.chains.attention import lower_attention
from netconv.runtime.planning.chains.chain import Chain, SplitError
from netconv.runtime.planning.chains.rms_norm import lower_rms_norm
from netconv.runtime.planning.chains.rotary import lower_rotary
from netconv.runtime.planning.groups import (
    BoundLayer,
    epilogue,
    fusion_obstacle,
    groups_in_branch,
    is_deferrable,
    leaks,
    segments_of,
)
from netconv.runtime.planning.state_layout import StateViews, place_states

Status = Literal["EXECUTED", "FUSED", "FOLDED", "OPTIMIZED_OUT"]


@dataclass(frozen=True)
class LayerWork:
    name: str
    type: str
    status: Status
    reason: str = ""
    problems: Sequence[Problem] = ()
    names: Sequence[str] = ()  # the source layers whose work this is


@dataclass(frozen=True)
class Work:
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]  # dense, or constant
    layers: Sequence[LayerWork]
    states: Mapping[str, StateViews] = field(default_factory=dict)  # they are in neither the inputs nor the outputs
    # A stage that is not the whole model has these for inputs and outputs, which stay on the device.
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

# Given several layers as one problem, and their source names: why they should run apart, if they should.
KernelObstacle = Callable[[Problem, Sequence[str]], str | None]


def lower_model(
    model: Model,
    binding: Binding,
    kernel_obstacle: KernelObstacle,
    half: Collection[str] = (),
    probe: Probe = NO_PROBE,
    states: Mapping[str, str] | None = None,
    code_type: Callable[[], DType] = lambda: UINT8,
) -> Work:
    """With a probe, the outputs are the watched tensors that are computed on the device."""
    return _Lowerer(model, binding, kernel_obstacle, Layout(model, binding, half, code_type)).run(probe, states or {})


class _Lowerer:
    def __init__(self, model: Model, binding: Binding, kernel_obstacle: KernelObstacle, layout: Layout) -> None:
        self._model = model
        self._binding = binding
        self._kernel_obstacle = kernel_obstacle
        self._layout = layout
        self._needed, self._reads = _needed_steps(binding)

    def run(self, probe: Probe, pairs: Mapping[str, str]) -> Work:
        stage, tensors = self._binding.stage, self._binding.tensors
        rooms = place_states(self._layout, self._binding, pairs)
        for tensor in () if stage.is_whole else map(tensors.__getitem__, stage.inputs):
            self._layout.reserve(tensor, View.empty(tensor.shape, tensor.dtype, tensor.order))
        inputs = {name: self._layout.allocate(tensors[name]) for name in stage.inputs}
        layers: list[LayerWork] = []
        outputs: dict[str, View] = {}
        for group in self._binding.groups:
            bound = [BoundLayer(own, steps, self._sources(own), self._results(own)) for own, steps in group]
            for part in groups_in_branch(bound[0], self._sources) if bound[0].op == "If" else [bound]:
                layers += (work := self._group(part))
                for name, tensor in part[-1].results.items():
                    if name in probe.watched and name not in outputs and self._layout.has(tensor):
                        is_written = part[-1].op == "Concat" or any(layer.problems for layer in work)
                        replacement = probe.replacements.get(name) if is_written else None
                        outputs[name], copies = self._tap(name, tensor, replacement)
                        layers.append(copies)
        if not stage.is_whole:
            return Work({}, outputs, layers, lent=inputs, kept=self._kept(inputs, layers))
        if probe.watched:
            return Work(inputs, outputs, layers)
        states, taken = {}, {view.storage for view in inputs.values()}
        taken |= {self._layout.view(tensors[name]).storage for name in stage.outputs if name not in pairs.values()}
        unchanged = unchanged_marks(self._model, pairs) if any(tensors[n].is_constant for n in pairs.values()) else {}
        for name, output in pairs.items():
            before, after = inputs.pop(name), self._layout.view(tensors[output])
            if tensors[output].is_constant and after.shape in unchanged.get(name, ()):
                after = before
            elif not _continues(after, before) and not (_fills(after) and after.storage not in taken):
                after = self._dense_copy(output, layers)
            taken.add(after.storage)
            states[name] = StateViews(before, after, rooms[name])
        for name in (name for name in stage.outputs if name not in pairs.values()):
            view = self._layout.view(tensors[name])
            is_ready = view.dtype == tensors[name].dtype and (view.is_constant or view.is_dense or not view.size)
            outputs[name] = view if is_ready else self._dense_copy(name, layers)
        return Work(inputs, outputs, layers, states)

    def _kept(self, inputs: Mapping[str, View], layers: list[LayerWork]) -> dict[str, Kept]:
        stage, tensors = self._binding.stage, self._binding.tensors
        kept = {name: Kept(View.empty(tensors[name].shape, tensors[name].dtype)) for name in stage.measured}
        taken = {view.storage for view in inputs.values()}
        for name in stage.outputs:
            view = self._layout.view(tensors[name])
            plain = tuple(range(view.rank))
            order = plain if name in stage.dense or view.storage.contents else view.order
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
        reason = "brings the output into the host's layout" if order is None else "stores it for a later stage"
        name = f"{output.partition(chr(0))[0]} (output)"
        layers.append(LayerWork(name, "Copy", "EXECUTED", reason, builder.problems, names=[name]))
        return dense

    def _tap(self, name: str, tensor: Tensor, replacement: Array | None) -> tuple[View, LayerWork]:
        builder = Builder(self._layout)
        view, copy = self._layout.view(tensor), View.empty(tensor.shape, tensor.dtype)
        offset = self._layout.code_offset(tensor)
        builder.copy(term("{0} - {1}", view, literal(offset, INT32), dtype=INT32) if offset else view, copy)
        if replacement is not None and (replacement.shape, replacement.dtype) == (tensor.shape, tensor.dtype):
            builder.copy(
                View.constant((replacement.astype(INT32) + offset).astype(UINT8) if offset else replacement), view
            )
        label = f"{name} (probe)"
        return copy, LayerWork(label, "Copy", "EXECUTED", problems=builder.problems, names=[label])

    def _sources(self, operation: Operation) -> list[str]:
        return [operation.name, *self._model.folded.get(operation.name, ())]

    def _results(self, operation: Operation) -> dict[str, Tensor]:
        return {name: self._binding.tensors[name] for name in operation.outputs if name}

    def _group(self, group: list[BoundLayer]) -> list[LayerWork]:
        start = group.index(head_of(group))
        rest, builder = group[start:], Builder(self._layout)
        deferred = [layer for layer in group[:start] if is_deferrable(layer, rest, self._reads)]
        apart = [self._layer(layer, []) for layer in group[:start] if layer not in deferred]
        for step in (layer.steps[0] for layer in deferred):
            try:
                self._layout.codes[step.result] = codes_of(builder, step)
            except ShapeError as error:
                raise step.operation.error(f"{error}.") from error
        head, *others = self._from_head(rest)
        names = [*head.names, *(name for layer in deferred for name in layer.sources)]
        head = replace(head, problems=[*builder.problems, *head.problems], names=names) if deferred else head
        return [*apart, *_fused_into([rest[0], *deferred]), head, *others]

    def _from_head(self, group: list[BoundLayer]) -> list[LayerWork]:
        # The Attention operator is defined by the same layers that exporters spell out.
        operators = [layer.op for layer in group]
        if kind := "attention" if operators == ["Attention"] else chain_kind(operators):
            return self._chain(group, _CHAINS[kind])
        segments = segments_of(group)
        lowered, work, reason = [*map(self._segment, segments)], list[LayerWork](), ""
        while segments:
            count, (head, *others), obstacle = self._longest_stretch(segments, lowered)
            work += [replace(head, reason=reason or head.reason), *others]
            segments, lowered, reason = segments[count:], lowered[count:], f"not fused at this size: {obstacle}"
        return work

    def _longest_stretch(
        self, segments: list[list[BoundLayer]], lowered: list[list[LayerWork]]
    ) -> tuple[int, list[LayerWork], str | None]:
        """How many of the first segments one kernel takes, their work, and why it takes no more."""
        obstacle = None
        for count in range(len(segments), 1, -1):
            members = [layer for segment in segments[:count] for layer in segment]
            problems = [problem for work in lowered[:count] for layer in work for problem in layer.problems]
            names = [name for work in lowered[:count] for layer in work for name in layer.names]
            is_chain = len(problems) == count and all(work[0].problems for work in lowered[:count])
            pair = Pair.of(*problems) if is_chain and not leaks(members, self._reads) else None
            refusal = self._kernel_obstacle(pair, names) if pair else "no kernel takes these layers together"
            if pair and not refusal:
                return count, [replace(lowered[0][0], problems=[pair], names=names), *_fused_into(members)], obstacle
            obstacle = refusal
        return 1, lowered[0], obstacle

    def _chain(self, group: list[BoundLayer], lower: Callable[[Chain], None]) -> list[LayerWork]:
        steps = [step for layer in group for step in layer.steps if step in self._needed]
        names, builder = [name for layer in group for name in layer.sources], Builder(self._layout)
        try:
            lower(Chain(builder, steps, self._reads))
            whole = next((p for p in builder.problems if isinstance(p, Attention)), builder.problems[-1])
            obstacle = self._kernel_obstacle(whole, names)
        except (SplitError, ShapeError) as error:
            obstacle = str(error)
        if obstacle:
            return [self._layer(layer, [], f"not fused at this size: {obstacle}") for layer in group]
        work = LayerWork(group[0].name, group[0].op, "EXECUTED", "", builder.problems, names)
        return [work, *_fused_into(group)]

    def _segment(self, segment: list[BoundLayer]) -> list[LayerWork]:
        head, *members = segment
        if members and (obstacle := fusion_obstacle(segment, self._needed, self._reads)):
            return [self._layer(layer, [], f"not fused at this size: {obstacle}") for layer in segment]
        return [self._layer(head, members), *_fused_into(segment)]

    def _layer(self, layer: BoundLayer, members: list[BoundLayer], reason: str = "") -> LayerWork:
        needed, builder = [step for step in layer.steps if step in self._needed], Builder(self._layout)
        try:
            if members:
                builder.epilogue = epilogue(builder, needed[0], [member.steps[0] for member in members])
            for step in needed:
                _lower(builder, step)
        except ShapeError as error:
            raise needed[0].operation.error(f"{error}.") from error
        if not builder.problems:
            return self._idle(layer)
        names = [name for member in (layer, *members) for name in member.sources]
        return LayerWork(layer.name, layer.op, "EXECUTED", reason, builder.problems, names)

    def _idle(self, layer: BoundLayer) -> LayerWork:
        if not self._needed.isdisjoint(layer.steps):
            is_in_place = layer.name in self._model.placement.copied
            why = "its inputs are written in place" if is_in_place else "it moves no data"
            return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", why)
        if all(tensor.is_known for step in layer.steps for tensor in step.outputs if tensor):
            return LayerWork(layer.name, layer.op, "FOLDED", "known once the input shapes are")
        return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", "no output needs it")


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


def _fused_into(layers: Sequence[BoundLayer]) -> list[LayerWork]:
    return [LayerWork(layer.name, layer.op, "FUSED", f"runs in {layers[0].name!r}") for layer in layers[1:]]


def _needed_steps(binding: Binding) -> tuple[set[Step], Counter[Tensor]]:
    """With how often each tensor is read by them, or as an output."""
    wanted = Counter(binding.tensors[name] for name in binding.stage.outputs)
    needed = set()
    for steps in reversed([steps for group in binding.groups for _, steps in group]):
        for step in reversed(steps):
            if any(tensor in wanted and not tensor.is_constant for tensor in step.outputs if tensor):
                needed.add(step)
                wanted.update(step.data_inputs())
    return needed, wanted


def _lower(builder: Builder, step: Step) -> None:
    outputs = [tensor for tensor in step.outputs if tensor]
    for tensor in (*step.data_inputs(), *outputs):
        if not takes_type(step.op, tensor.dtype):
            hint = f" {NARROWING}" * (tensor.dtype == FLOAT64)
            raise step.operation.error(f"the type {tensor.dtype} is not supported.{hint}", UnsupportedError)
    if step.op not in LOWERINGS:
        raise step.operation.error(f"{step.op} is not supported.", UnsupportedError)
    if not all(is_found_empty(tensor.size) for tensor in outputs):
        LOWERINGS[step.op](builder, step)
    else:
        for tensor in outputs:
            builder.output(tensor)


_CHAINS: dict[str, Callable[[Chain], None]] = {
    "attention": partial(lower_attention, lower=_lower),
    "rms_norm": lower_rms_norm,
    "rotary": lower_rotary,
}
