"""Follows the type and the origin of each tensor, to tell which values the host can know before a segment runs."""

import math
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from netconv.analysis.dependence import Origin, output_origin
from netconv.analysis.partition.decomposition import decompose
from netconv.ir.assembly import released
from netconv.ir.inference import NOTHING_KNOWN, infer_in_scope
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Kind, Known
from netconv.ir.ops.table import record_of
from netconv.ir.types import TensorType, static_shape

_SHORT = 16  # elements


@dataclass(frozen=True)
class Scope:
    """What the partitioner knows of the tensors that one graph can name.

    Here `Origin.DATA` covers every value that the host would have to read back from the device.
    """

    opset: int
    device_operators: Collection[str]
    known: ChainMap[str, Known]
    origins: ChainMap[str, Origin]

    def child(self, inputs: Mapping[str, Known]) -> "Scope":
        """The scope of an inner graph that takes these inputs."""
        origins = {name: _origin_of_input(known.type) for name, known in inputs.items()}
        return replace(self, known=self.known.new_child(dict(inputs)), origins=self.origins.new_child(origins))

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin.WEIGHTS)

    def is_from_weights(self, name: str) -> bool:
        return self.origin(name) == Origin.WEIGHTS

    def type_of(self, name: str) -> TensorType:
        return self.known.get(name, NOTHING_KNOWN).type

    def read_backs(self, operation: Operation) -> list[str]:
        """The computed values that must be read back before the operation can be planned."""
        structural = record_of(operation.op).structural
        return [name for p, name in enumerate(operation.inputs) if p in structural and self.origin(name) == Origin.DATA]

    def decomposition(self, operation: Operation) -> list[Operation] | None:
        """The operations that replace one which no single segment can run, or None if it can stay."""
        self._infer(operation)
        if operation.op in self.device_operators:
            return None
        if record_of(operation.op).kind == Kind.DATA_SHAPED and all(map(self.is_from_weights, operation.inputs)):
            return None
        return decompose(operation, self.opset, {name: self.type_of(name) for name in operation.inputs if name})

    def add(self, operation: Operation) -> bool:
        """Records the operation's outputs, and returns whether it is a control layer."""
        self._infer(operation)
        if operation.op == "If" and (origins := self._origins_if_inlined(operation)) is not None:
            self.origins.update(origins)
            return False
        outputs = [name for name in operation.outputs if name]
        origin = output_origin(operation.op, map(self.origin, operation.inputs))
        is_control = self._is_control(operation, origin)
        if is_control or not self._host_evaluates(operation.op, origin, outputs):
            origin = Origin.DATA
        self.origins.update(dict.fromkeys(outputs, origin))
        return is_control

    def _infer(self, operation: Operation) -> None:
        if not all(name in self.known for name in operation.outputs if name):
            infer_in_scope(operation, self.opset, self.known)

    def _is_control(self, operation: Operation, origin: Origin) -> bool:
        if operation.op == "Identity":  # without an element type, it may pass on a sequence
            return origin == Origin.DATA and not self.type_of(operation.outputs[0]).dtype
        return operation.op == "If" or record_of(operation.op).kind in (Kind.LOOP, Kind.SEQUENCE)

    def _host_evaluates(self, op: str, origin: Origin, outputs: Collection[str]) -> bool:
        """Whether the host can compute these outputs, given the values of the inputs."""
        if origin == Origin.WEIGHTS:
            return True
        if origin == Origin.SHORT_INPUTS and not all(_is_short(self.type_of(name)) for name in outputs):
            return False
        return record_of(op).evaluate is not None

    def _origins_if_inlined(self, choice: Operation) -> dict[str, Origin] | None:
        """The origins of an If's outputs if a segment can take its branch as ordinary layers, or else None."""
        if self.read_backs(choice):
            return None
        origins = dict.fromkeys(choice.outputs, max(Origin.SHAPES, self.origin(choice.inputs[0])))
        for branch in released(choice).subgraphs.values():
            inner = self.child({})
            for layer in branch.operations:
                if inner.decomposition(layer) or inner.add(layer) or inner.read_backs(layer):
                    return None
            if any(inner.type_of(name).container for name in branch.outputs):
                return None
            for name, own in zip(choice.outputs, branch.outputs, strict=True):
                origins[name] = max(origins[name], inner.origin(own))
        return {name: origin for name, origin in origins.items() if name}


def _is_short(kind: TensorType) -> bool:
    shape = static_shape(kind.shape)
    return shape is not None and len(shape) <= 1 and math.prod(shape) <= _SHORT


def _origin_of_input(kind: TensorType) -> Origin:
    is_whole_numbers = kind.dtype is not None and kind.dtype.kind in "biu"
    return Origin.SHORT_INPUTS if is_whole_numbers and _is_short(kind) else Origin.DATA
