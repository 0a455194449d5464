"""Puts each layer into the earliest segment that can run it, so that the host waits as few times as it can.

A layer runs in the phase of its latest input, or in a later one if the host must first read that input back. Views
and shape arithmetic belong to no one segment: each segment repeats those that it needs, so that little has to be
stored between segments. `segments.py` then collects the layers of each phase.
"""

from collections import ChainMap
from collections.abc import Collection, Sequence
from dataclasses import replace

from netconv.analysis.dependence import Origin
from netconv.analysis.partition.graph import Control, PartitionedGraph, Segment
from netconv.analysis.partition.scope import Scope
from netconv.analysis.partition.segments import PartitionBuilder
from netconv.analysis.partition.units import INPUT_PHASE, Unit, control_inputs, is_control_phase, phase_of
from netconv.ir.assembly import released
from netconv.ir.graph import Model
from netconv.ir.inference import known_of, subgraph_inputs
from netconv.ir.node import Constant
from netconv.ir.operation import Operation, Subgraph
from netconv.ir.ops.record import Kind, Known
from netconv.ir.ops.searches import COORDINATES
from netconv.ir.ops.table import record_of
from netconv.ir.types import SMALL_TENSOR, UNKNOWN, TensorType


def partition_model(model: Model, device_operators: Collection[str]) -> PartitionedGraph:
    """Partitions the model into segments and control layers. Most models are a single segment."""
    whole = Segment.whole(model)
    weights = {tensor.name: _known_of_weights(tensor) for tensor in model.tensors() if isinstance(tensor, Constant)}
    inputs = {tensor.name: known_of(model, tensor) for tensor in model.graph.inputs}
    scope = Scope(model.opset, device_operators, ChainMap(weights, model.known), ChainMap()).child(inputs)
    partitioner = _Partitioner(scope, weights.keys(), ChainMap(), prefix="")
    for group in whole.groups:
        partitioner.add(group)
    output_types = [scope.type_of(name) for name in whole.outputs]
    if partitioner.is_one_segment and not any(known.type.container for known in inputs.values()):
        return PartitionedGraph([whole], whole.inputs, whole.outputs, output_types)
    return partitioner.partition(whole.outputs, output_types)


def is_one_segment(partitioned: PartitionedGraph) -> bool:
    """Whether the partitioned graph is the whole model as it stands."""
    return any(isinstance(part, Segment) and part.is_whole for part in partitioned.parts)


def _known_of_weights(tensor: Constant) -> Known:
    """The type of a constant, and its value if it is small. Large weights may be packed, and decide no shape."""
    is_small = len(tensor.shape) <= 1 and sum(tensor.shape) <= SMALL_TENSOR
    return Known.of(tensor.values) if is_small else Known(TensorType.of(tensor))


class _Partitioner:
    """Gives a phase to each group of one graph. Each branch and each loop's body has a partitioner of its own."""

    def __init__(self, scope: Scope, weights: Collection[str], outer: ChainMap[str, Unit], prefix: str) -> None:
        self._scope = scope
        self._weights = weights
        self._prefix = prefix
        # A body repeats the outer layers that read only weights, so it sees their writers, and no other outer ones.
        self._weight_writers = outer.new_child()
        self._writers = self._weight_writers.new_child()
        self._units: list[Unit] = []
        self._has_decomposed = False

    @property
    def is_one_segment(self) -> bool:
        return not self._has_decomposed and all(unit.phase == 0 for unit in self._units)

    def add(self, group: Sequence[Operation]) -> None:
        """Adds the next fused group. One that a single segment cannot run is added layer by layer."""
        decompositions = [self._scope.decomposition(operation) for operation in group]
        if any(decompositions):
            self._has_decomposed = True
            for operation, steps in zip(group, decompositions, strict=True):
                self._add_unfused(steps or [operation])
            return
        controls = [operation for operation in group if self._scope.add(operation)]
        read_backs = [name for operation in group for name in self._scope.read_backs(operation)]
        reads_back_own_value = any(name in operation.outputs for name in read_backs for operation in group)
        if len(group) > 1 and (controls or reads_back_own_value):
            self._add_unfused(group)
        elif controls:
            self._record(self._control_unit(controls[0]))
        else:
            self._record(self._layer_unit(group, read_backs))

    def partition(self, outputs: Sequence[str], output_types: Sequence[TensorType]) -> PartitionedGraph:
        return PartitionBuilder(self._writers, self._weights, self._prefix).build(self._units, outputs, output_types)

    def _add_unfused(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            self.add([operation])

    def _record(self, unit: Unit) -> None:
        self._units.append(unit)
        is_from_weights = all(map(self._scope.is_from_weights, unit.outputs))
        writers = self._weight_writers if is_from_weights else self._writers
        writers.update(dict.fromkeys(unit.outputs, unit))

    def _layer_unit(self, group: Sequence[Operation], read_backs: Sequence[str]) -> Unit:
        phases = [phase_of(name, self._writers) for operation in group for name in operation.inputs]
        for name in read_backs:
            # The host can read a value only after the segment that computes it has run, and has stored it.
            phases.append(phase_of(name, self._writers) + 1)
            if name in self._writers:
                self._writers[name].is_repeated = False
        phase = max([0, *phases])
        unit = Unit(group, phase + 1 if is_control_phase(phase) else phase)
        is_on_host = all(self._scope.origin(name) < Origin.DATA for name in unit.outputs)
        unit.is_repeated = is_on_host or all(map(self._is_view, group))
        return unit

    def _is_view(self, operation: Operation) -> bool:
        if operation.op == "Gather":  # of one constant index
            index = operation.inputs[1]
            return self._scope.is_from_weights(index) and self._scope.type_of(index).shape in ((), (1,))
        return record_of(operation.op).kind == Kind.VIEW or operation.op == COORDINATES

    def _control_unit(self, operation: Operation) -> Unit:
        own = released(operation)
        control = Control(own, {key: self._partition_body(own, key, body) for key, body in own.subgraphs.items()})
        phase = max((phase_of(name, self._writers) for name in control_inputs(control)), default=INPUT_PHASE)
        return Unit([operation], phase if is_control_phase(phase) else phase + 1, control=control)

    def _partition_body(self, operation: Operation, key: str, body: Subgraph) -> PartitionedGraph:
        scope = self._scope.child(self._body_inputs(operation, body))
        prefix = f"{self._prefix}{operation.outputs[0]}\0{key}\0"
        partitioner = _Partitioner(scope, self._weights, self._weight_writers, prefix)
        for group in body.layers():
            partitioner.add(group)
        types = [_completed(body.declared.get(name, UNKNOWN), scope.type_of(name)) for name in body.outputs]
        partitioned = partitioner.partition(body.outputs, types)
        return replace(partitioned, inputs=[name for name in partitioned.inputs if name not in body.parameters])

    def _body_inputs(self, operation: Operation, body: Subgraph) -> dict[str, Known]:
        """The types of a body's parameters, and of the outer tensors that it reads and that are not from weights."""
        read = {*body.outputs, *(name for inner in body.operations for name in inner.inputs)}
        inputs = {name: Known(self._scope.type_of(name)) for name in read if not self._scope.is_from_weights(name)}
        inputs |= subgraph_inputs(operation, body, [None] * len(operation.inputs))
        if operation.op == "Loop" and body.parameters:
            counter = body.parameters[0]
            inputs[counter] = Known(body.declared.get(counter, UNKNOWN))
        return inputs


def _completed(declared: TensorType, inferred: TensorType) -> TensorType:
    """The declared type, with what it leaves open taken from the inferred one."""
    shape = inferred.shape if declared.shape is None else declared.shape
    if shape and inferred.shape and len(shape) == len(inferred.shape):
        shape = tuple(own if isinstance(own, int) else other for own, other in zip(shape, inferred.shape, strict=True))
    return replace(declared, dtype=declared.dtype or inferred.dtype, shape=shape)
