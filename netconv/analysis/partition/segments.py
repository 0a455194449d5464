"""Collects units into the parts of a partitioned graph, once each unit has its phase.

It works from the last phase to the first, so that each segment knows what the later parts read from it.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from netconv.analysis.partition.graph import Control, PartitionedGraph, Segment
from netconv.analysis.partition.units import INPUT_PHASE, Unit, control_inputs, is_control_phase, phase_of
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of
from netconv.ir.types import TensorType

# By tensor: True if its elements are read, and False if only its shape is.
Reads = dict[str, bool]


class PartitionBuilder:
    """Builds the partition of one graph. `writers` has the unit that computes each tensor."""

    def __init__(self, writers: Mapping[str, Unit], weights: Collection[str], prefix: str) -> None:
        self._writers = writers
        self._weights = weights
        self._prefix = prefix
        self._reads: dict[int, Reads] = defaultdict(dict)  # by phase: what later parts read from it
        self._dense: set[str] = set()  # the tensors that must lie in C order

    def build(
        self, units: Sequence[Unit], outputs: Sequence[str], output_types: Sequence[TensorType]
    ) -> PartitionedGraph:
        outputs = [self._behind_identities(name) for name in outputs]
        self._read_densely(outputs)
        controls: dict[int, list[Control]] = defaultdict(list)
        for unit in units:
            if unit.control:
                controls[unit.phase].append(unit.control)
        parts: list[Segment | Control] = []
        last_phase = max([0, *(unit.phase for unit in units)])
        for phase in reversed(range(INPUT_PHASE, last_phase + 1)):
            if is_control_phase(phase):
                for control in reversed(controls[phase]):
                    parts.append(control)
                    self._read_densely(control_inputs(control))
            elif self._reads[phase]:
                parts.append(self._segment(phase))
        inputs = [name for name in self._reads[INPUT_PHASE] if name not in self._writers]
        return PartitionedGraph(parts[::-1], inputs, outputs, output_types)

    def _behind_identities(self, name: str) -> str:
        """The tensor that a chain of Identity layers passes on. Bodies return their condition so, for example."""
        while (unit := self._writers.get(name)) and [operation.op for operation in unit.group] == ["Identity"]:
            name = unit.group[0].inputs[0]
        return name

    def _read(self, name: str, reads_elements: bool) -> None:
        if name and name not in self._weights:
            _add_read(self._reads[phase_of(name, self._writers)], name, reads_elements)

    def _read_densely(self, names: Iterable[str]) -> None:
        """Records a read by a control layer or by the caller, neither of which takes strides."""
        for name in names:
            self._dense.add(name)
            self._read(name, reads_elements=True)

    def _segment(self, phase: int) -> Segment:
        reads = self._reads[phase]
        groups, inputs = self._groups_and_inputs(phase, reads)
        outputs = [name for name, reads_elements in reads.items() if reads_elements]
        measured = [name for name, reads_elements in reads.items() if not reads_elements]
        for name, reads_elements in inputs.items():
            self._read(name, reads_elements)
        return Segment(groups, list(inputs), outputs, measured, self._dense.intersection(outputs), self._prefix)

    def _groups_and_inputs(self, phase: int, outputs: Reads) -> tuple[list[Sequence[Operation]], Reads]:
        """The groups that a segment needs for its outputs, and what it takes from earlier parts."""
        reads = dict(outputs)
        inputs: Reads = {}
        groups = []
        members = {self._writers[name].position: self._writers[name] for name in outputs}
        # The latest unit comes first, so that all readers of a tensor have been seen before its writer.
        pending = [-position for position in members]
        heapq.heapify(pending)
        while pending:
            unit = members[-heapq.heappop(pending)]
            groups.append(unit.group)
            for name, reads_elements in _operands(unit, is_read=any(map(reads.get, unit.outputs))):
                _add_read(reads, name, reads_elements)
                writer = self._writers.get(name)
                if writer is not None and (writer.is_repeated or writer.phase == phase):
                    if writer.position not in members:
                        members[writer.position] = writer
                        heapq.heappush(pending, -writer.position)
                elif name not in self._weights:
                    inputs[name] = reads[name]
        return groups[::-1], inputs


def _add_read(reads: Reads, name: str, reads_elements: bool) -> None:
    reads[name] = reads_elements or reads.get(name, False)


def _operands(unit: Unit, *, is_read: bool) -> Iterator[tuple[str, bool]]:
    """Yields each input of a unit, with whether its elements are read.

    A single layer whose own elements are not read needs only the shapes of its inputs, and their structural values.
    """
    first = unit.group[0]
    is_computed = is_read or len(unit.group) > 1 or first.op == "If" or not record_of(first.op).name
    for operation in unit.group:
        record = record_of(operation.op)
        for position, name in enumerate(operation.inputs):
            if name:
                yield name, position in record.structural or (is_computed and record.kind != Kind.SHAPE_READER)
