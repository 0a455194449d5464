"""Puts each layer into the earliest segment that can plan it, so that the host waits as few times as it can.

Segments have the even times, and control layers the odd ones. Views and shape arithmetic belong to no segment: each
segment repeats those that it needs, so that little has to be stored between them.
"""

import heapq
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from netconv.analysis.partition.flow import Flow, Level
from netconv.analysis.partition.program import Control, Program, Segment
from netconv.ir.assembly import released
from netconv.ir.graph import Model
from netconv.ir.inference import known_of, subgraph_inputs
from netconv.ir.node import Constant
from netconv.ir.operation import Operation, Subgraph
from netconv.ir.ops.record import Kind, Known
from netconv.ir.ops.searches import COORDINATES
from netconv.ir.ops.table import record_of
from netconv.ir.types import SMALL_TENSOR, UNKNOWN, TensorType

_positions = itertools.count()


@dataclass(eq=False)
class _Unit:
    """A fused group, or a control layer."""

    group: Sequence[Operation]
    time: int
    is_repeated: bool = False  # in each segment that needs it
    control: Control | None = None
    position: int = field(default_factory=lambda: next(_positions))

    @property
    def outputs(self) -> list[str]:
        return [name for operation in self.group for name in operation.outputs if name]


def partition(model: Model, device_operators: Collection[str]) -> Program | None:
    """Partitions the model, or returns None if the whole model is one segment."""
    program = partition_model(model, device_operators)
    return None if is_one_segment(program) else program


def is_one_segment(program: Program) -> bool:
    return any(isinstance(part, Segment) and part.is_whole for part in program.parts)


def partition_model(model: Model, device_operators: Collection[str]) -> Program:
    """Partitions the model into segments and control layers. Most models are a single segment."""
    weights = {tensor.name: _weights_known(tensor) for tensor in model.tensors() if isinstance(tensor, Constant)}
    whole, inputs = Segment.whole(model), {tensor.name: known_of(model, tensor) for tensor in model.graph.inputs}
    flow = Flow(model.opset, device_operators, ChainMap(weights, model.known), ChainMap()).given(inputs)
    partitioner = _Partitioner(flow, weights.keys(), ChainMap(), "")
    partitioner.add(whole.groups)
    output_types = [flow.type_of(name) for name in whole.outputs]
    if partitioner.is_one_segment and not any(known.type.container for known in inputs.values()):
        return Program([whole], whole.inputs, whole.outputs, output_types)
    return partitioner.program(whole.outputs, output_types)


def _weights_known(tensor: Constant) -> Known:
    """Large weights may be packed, and no shape depends on them."""
    is_small = len(tensor.shape) <= 1 and sum(tensor.shape) <= SMALL_TENSOR
    return Known.of(tensor.values) if is_small else Known(TensorType.of(tensor))


class _Partitioner:
    def __init__(self, flow: Flow, weights: Collection[str], derived: ChainMap[str, _Unit], scope: str) -> None:
        self._flow, self._weights, self._scope = flow, weights, scope
        self._derived = derived.new_child()  # the writers of what follows from weights alone, outside a body too
        self._writers = self._derived.new_child()
        self._units: list[_Unit] = []
        self.is_one_segment = True

    def add(self, groups: Iterable[Sequence[Operation]]) -> None:
        for group in groups:
            spellings = [(operation, self._flow.spelling(operation)) for operation in group]
            if any(spelling for _, spelling in spellings):
                self.is_one_segment = False
                self.add([step] for operation, spelling in spellings for step in spelling or [operation])
                continue
            controls = [self._flow.follow(operation) for operation in group]
            asked = [name for operation in group for name in self._flow.asked(operation)]
            if len(group) > 1 and (any(controls) or any(name in op.outputs for name in asked for op in group)):
                self.add([operation] for operation in group)
            else:
                self._note(self._control(group[0]) if controls[0] else self._layer(group, asked))

    def _time(self, name: str) -> int:
        return self._writers[name].time if name in self._writers else -1

    def _note(self, unit: _Unit) -> None:
        self._units.append(unit)
        self.is_one_segment &= unit.time == 0
        is_derived = not any(map(self._flow.level, unit.outputs))
        (self._derived if is_derived else self._writers).update(dict.fromkeys(unit.outputs, unit))

    def _layer(self, group: Sequence[Operation], asked: Sequence[str]) -> _Unit:
        for name in filter(self._writers.__contains__, asked):
            self._writers[name].is_repeated = False
        times = [0, *(self._time(name) for op in group for name in op.inputs), *(self._time(n) + 1 for n in asked)]
        unit = _Unit(group, max(times) + max(times) % 2)
        is_light = all(self._flow.level(name) < Level.DATA for name in unit.outputs)
        unit.is_repeated = is_light or all(map(self._is_view, group))
        return unit

    def _is_view(self, operation: Operation) -> bool:
        if operation.op == "Gather":
            index = operation.inputs[1]
            return self._flow.level(index) == Level.WEIGHTS and self._flow.type_of(index).shape in ((), (1,))
        return record_of(operation.op).kind == Kind.VIEW or operation.op == COORDINATES

    def _control(self, operation: Operation) -> _Unit:
        own = released(operation)
        control = Control(own, {key: self._body(own, key, body) for key, body in own.subgraphs.items()})
        return _Unit([operation], max(map(self._time, _reads(control)), default=-1) | 1, control=control)

    def _body(self, operation: Operation, key: str, body: Subgraph) -> Program:
        read = {*body.outputs, *(name for inner in body.operations for name in inner.inputs)}
        inputs = {name: Known(self._flow.type_of(name)) for name in read if self._flow.level(name)}
        inputs |= subgraph_inputs(operation, body, [None] * len(operation.inputs))
        if operation.op == "Loop" and body.parameters:
            inputs[body.parameters[0]] = Known(body.declared.get(body.parameters[0], UNKNOWN))
        flow = self._flow.given(inputs)
        inner = _Partitioner(flow, self._weights, self._derived, f"{self._scope}{operation.outputs[0]}\0{key}\0")
        inner.add(body.layers())
        kinds = [_completed(body.declared.get(name, UNKNOWN), flow.type_of(name)) for name in body.outputs]
        program = inner.program(body.outputs, kinds)
        return replace(program, inputs=[name for name in program.inputs if name not in body.parameters])

    def program(self, outputs: Sequence[str], kinds: Sequence[TensorType]) -> Program:
        outputs = list(map(self._behind_identities, outputs))
        units: dict[int, list[_Unit]] = defaultdict(list)
        for unit in self._units:
            units[unit.time].append(unit)
        # By the time at which it is computed: whether a later part reads a tensor's elements, or only its shape.
        wanted: dict[int, dict[str, bool]] = defaultdict(dict)
        dense, parts = set(outputs), list[Segment | Control]()

        def want(reads: Iterable[tuple[str, bool]]) -> None:
            for name, has_data in reads:
                if name and name not in self._weights:
                    wanted[self._time(name)][name] = has_data or wanted[self._time(name)].get(name, False)

        want((name, True) for name in outputs)
        for time in range(max([0, *units]), -2, -1):
            if time % 2:
                for control in filter(None, (unit.control for unit in reversed(units[time]))):
                    parts.append(control)
                    dense.update(_reads(control))
                    want((name, True) for name in _reads(control))
            elif wanted[time]:
                members, inputs = self._members(time, wanted[time])
                kept = [name for name, has_data in wanted[time].items() if has_data]
                measured = [name for name, has_data in wanted[time].items() if not has_data]
                parts.append(Segment(members, [*inputs], kept, measured, dense.intersection(kept), self._scope))
                want(inputs.items())
        return Program(parts[::-1], [name for name in wanted[-1] if name not in self._writers], outputs, kinds)

    def _behind_identities(self, name: str) -> str:
        """A body hands on its condition, and much else, through an Identity."""
        while (unit := self._writers.get(name)) and [operation.op for operation in unit.group] == ["Identity"]:
            name = unit.group[0].inputs[0]
        return name

    def _members(self, time: int, outputs: dict[str, bool]) -> tuple[list[Sequence[Operation]], dict[str, bool]]:
        """The groups that a segment needs for its outputs, and what it takes from earlier parts."""
        has_data, inputs, members = dict(outputs), {}, list[Sequence[Operation]]()
        units = {unit.position: unit for unit in map(self._writers.__getitem__, outputs)}
        heapq.heapify(pending := [-position for position in units])
        while pending:
            unit = units[-heapq.heappop(pending)]
            members.append(unit.group)
            for name, is_read in _operands(unit, any(map(has_data.get, unit.outputs))):
                has_data[name] = is_read or has_data.get(name, False)
                writer = self._writers.get(name)
                if writer is None or not (writer.is_repeated or writer.time == time):
                    inputs[name] = has_data[name]
                elif writer.position not in units:
                    units[writer.position] = writer
                    heapq.heappush(pending, -writer.position)
        return members[::-1], {name: is_read for name, is_read in inputs.items() if name not in self._weights}


def _completed(declared: TensorType, inferred: TensorType) -> TensorType:
    shape = inferred.shape if declared.shape is None else declared.shape
    if shape and inferred.shape and len(shape) == len(inferred.shape):
        shape = tuple(own if isinstance(own, int) else other for own, other in zip(shape, inferred.shape, strict=True))
    return replace(declared, dtype=declared.dtype or inferred.dtype, shape=shape)


def _operands(unit: _Unit, is_computed: bool) -> Iterator[tuple[str, bool]]:
    """Each with whether its elements are read. A layer that is only measured needs no more than the shapes."""
    is_computed |= len(unit.group) > 1 or unit.group[0].op == "If" or not record_of(unit.group[0].op).name
    for operation in unit.group:
        record = record_of(operation.op)
        for position, name in enumerate(operation.inputs):
            if name:
                yield name, position in record.structural or (is_computed and record.kind != Kind.SHAPE_READER)


def _reads(control: Control) -> list[str]:
    return [*control.operation.inputs, *(name for body in control.bodies.values() for name in body.inputs)]
