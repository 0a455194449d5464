"""Follows what each tensor depends on, to tell which values the host can know before a plan runs."""

import math
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from netconv.analysis.partition.decomposition import spelled_out
from netconv.ir.assembly import released
from netconv.ir.inference import NOTHING_KNOWN, infer_in_scope
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Kind, Known
from netconv.ir.ops.table import record_of
from netconv.ir.types import TensorType, static_shape

_SHORT = 16


class Level(IntEnum):
    WEIGHTS = 0
    SHAPES = 1
    SHORT_INPUTS = 2  # a few integers that were given, such as a length or a loop's counter
    DATA = 3


@dataclass(frozen=True)
class Flow:
    opset: int
    device_operators: Collection[str]
    known: ChainMap[str, Known]
    levels: ChainMap[str, Level]

    def given(self, inputs: Mapping[str, Known]) -> "Flow":
        """For a graph that takes these as its inputs."""
        levels = {name: _level_of_input(known.type) for name, known in inputs.items()}
        return replace(self, known=self.known.new_child(dict(inputs)), levels=self.levels.new_child(levels))

    def level(self, name: str) -> Level:
        return self.levels.get(name, Level.WEIGHTS)

    def type_of(self, name: str) -> TensorType:
        return self.known.get(name, NOTHING_KNOWN).type

    def asked(self, operation: Operation) -> list[str]:
        """The computed values that must be read back before the operation can be planned."""
        structural = record_of(operation.op).structural
        return [name for p, name in enumerate(operation.inputs) if p in structural and self.level(name) == Level.DATA]

    def spelling(self, operation: Operation) -> list[Operation] | None:
        """What stands in the operation's place, if no single plan can run it."""
        self._infer(operation)
        if record_of(operation.op).kind == Kind.DATA_SHAPED and not any(map(self.level, operation.inputs)):
            return None
        types = {name: self.type_of(name) for name in operation.inputs if name}
        return None if operation.op in self.device_operators else spelled_out(operation, self.opset, types)

    def follow(self, operation: Operation) -> bool:
        """Notes the operation's outputs. Returns whether it is a control layer."""
        self._infer(operation)
        record, outputs = record_of(operation.op), [name for name in operation.outputs if name]
        if operation.op == "If" and (levels := self._inlined(operation)) is not None:
            self.levels.update(levels)
            return False
        is_control = record.kind in (Kind.LOOP, Kind.SEQUENCE) or operation.op == "If"
        level = max(map(self.level, operation.inputs), default=Level.WEIGHTS)
        is_control |= operation.op == "Identity" and level == Level.DATA and not self.type_of(outputs[0]).dtype
        has_grown = level == Level.SHORT_INPUTS and not all(_is_short(self.type_of(name)) for name in outputs)
        if record.kind == Kind.SHAPE_READER:
            level = Level.SHAPES
        elif is_control or has_grown or record.kind == Kind.RANDOM or (level and not record.evaluate):
            level = Level.DATA
        self.levels.update(dict.fromkeys(outputs, level))
        return is_control

    def _infer(self, operation: Operation) -> None:
        if not all(name in self.known for name in operation.outputs if name):
            infer_in_scope(operation, self.opset, self.known)

    def _inlined(self, choice: Operation) -> dict[str, Level] | None:
        """The levels of an If's outputs, if a plan can take its branch as ordinary layers."""
        if self.asked(choice):
            return None
        levels = dict.fromkeys(choice.outputs, max(Level.SHAPES, self.level(choice.inputs[0])))
        for branch in released(choice).subgraphs.values():
            inner = self.given({})
            if any(inner.spelling(layer) or inner.follow(layer) or inner.asked(layer) for layer in branch.operations):
                return None
            if any(inner.type_of(name).container for name in branch.outputs):
                return None
            for name, own in zip(choice.outputs, branch.outputs, strict=True):
                levels[name] = max(levels[name], inner.level(own))
        return {name: level for name, level in levels.items() if name}


def _is_short(kind: TensorType) -> bool:
    shape = static_shape(kind.shape)
    return shape is not None and len(shape) <= 1 and math.prod(shape) <= _SHORT


def _level_of_input(kind: TensorType) -> Level:
    is_whole_numbers = kind.dtype is not None and kind.dtype.kind in "biu"
    return Level.SHORT_INPUTS if is_whole_numbers and _is_short(kind) else Level.DATA
