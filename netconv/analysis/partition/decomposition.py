"""Decomposes the operators that no single plan can run.

One whose size depends on data becomes a search, which fills a buffer of bounded size and gives a count, and steps that
take so many of its entries. One that ONNX defines by a loop becomes that definition.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from netconv.ir.assembly import capture
from netconv.ir.functions import function_body, has_function_body, in_float32
from netconv.ir.operation import Operation, Subgraph, nested
from netconv.ir.ops.record import Kind
from netconv.ir.ops.searches import COORDINATES, DISTINCT, LEADING, POSITIONS, SELECTED, SUPPRESS
from netconv.ir.ops.table import OPERATORS, record_of
from netconv.ir.types import FLOAT32, NARROW_FLOATS, TensorType, labelled

_NEEDS_SEGMENTS = (Kind.DATA_SHAPED, Kind.LOOP, Kind.SEQUENCE)


class _Steps:
    """They all go by the name of the layer that they spell out."""

    def __init__(self, layer: Operation) -> None:
        self.layer, self.operations = layer, list[Operation]()
        self._prefix = next(filter(None, layer.outputs), layer.name)

    def name(self, own: object) -> str:
        return f"{self._prefix}\0{own}"

    def add(self, op: str, inputs: list[str], count: int = 1, into: str = "", **attrs: Any) -> list[str]:
        outputs = [into or self.name(f"{len(self.operations)}:{position}") for position in range(count)]
        self.operations.append(Operation(self.layer.name, op, inputs, outputs, attrs))
        return outputs

    def found(self, mask: str) -> str:
        """The flat positions of all that is not zero."""
        return self.add(LEADING, self.add(POSITIONS, [mask], 2))[0]

    def along_axis(self) -> tuple[str, int]:
        """The first input and its axis. Without one, the operator works on all elements in a row."""
        x = self.layer.inputs[0]
        if "axis" in self.layer.attrs:
            return x, self.layer.attrs["axis"]
        return self.add("Reshape", [x, *self.add("Constant", [], value=np.array([-1]))])[0], 0


def _non_zero(steps: _Steps) -> None:
    (x,), (y,) = steps.layer.inputs, steps.layer.outputs
    steps.add(COORDINATES, [steps.found(x), *steps.add("Shape", [x])], into=y)


def _compress(steps: _Steps) -> None:
    x, axis = steps.along_axis()
    steps.add("Gather", [x, steps.found(steps.layer.inputs[1])], into=steps.layer.outputs[0], axis=axis)


def _suppression(steps: _Steps) -> None:
    (kept,) = steps.add(SUPPRESS, steps.layer.inputs, center_point_box=steps.layer.attrs.get("center_point_box", 0))
    steps.add(SELECTED, [steps.found(kept), kept], into=steps.layer.outputs[0])


def _unique(steps: _Steps) -> None:
    (x, axis), (y, indices, inverse, counts) = steps.along_axis(), [*steps.layer.outputs, "", "", ""][:4]
    firsts, groups, sizes, count = steps.add(DISTINCT, [x], 4, axis=axis, sorted=steps.layer.attrs.get("sorted", 1))
    steps.add("Gather", [x, *steps.add(LEADING, [firsts, count], into=indices)], into=y, axis=axis)
    steps.add("Identity", [groups], into=inverse)
    steps.add(LEADING, [sizes, count], into=counts)


_SEARCHES: dict[str, Callable[[_Steps], None]] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
    "NonZero": _non_zero,
    "Unique": _unique,
}


def decompose(operation: Operation, opset: int, types: Mapping[str, TensorType]) -> list[Operation] | None:
    """The operations that replace this one, or None if it can stay as it is."""
    if operation.op in _SEARCHES:
        _SEARCHES[operation.op](steps := _Steps(operation))
        return steps.operations
    if operation.op in OPERATORS or not has_function_body(operation.op, opset):
        return None
    if not all(kind.dtype for kind in types.values()):
        return None
    plain = {name: replace(kind, shape=kind.shape and labelled(kind.shape)) for name, kind in types.items()}
    wide = {name: replace(kind, dtype=FLOAT32) if kind.dtype in NARROW_FLOATS else kind for name, kind in plain.items()}
    definition = function_body(operation, opset, wide)
    if not definition or not any(
        record_of(inner.op).kind in _NEEDS_SEGMENTS for inner in nested(definition.operations)
    ):
        return None
    body = definition if wide == plain else in_float32(operation, opset, plain)
    given = dict(zip(body.parameters, operation.inputs + [""] * len(body.parameters), strict=False))
    given |= {own: name for own, name in zip(body.outputs, operation.outputs, strict=False) if name}
    steps = _Steps(operation)
    return _renamed(body, operation.name, lambda own: own and given.get(own, steps.name(own))).operations


def _renamed(body: Subgraph, layer: str, rename: Callable[[str], str]) -> Subgraph:
    operations = []
    for inner in body.operations:
        attrs = inner.attrs | {key: _renamed(graph, layer, rename) for key, graph in inner.subgraphs.items()}
        operations.append(
            Operation(layer, inner.op, [*map(rename, inner.inputs)], [*map(rename, inner.outputs)], attrs)
        )
        capture(operations[-1])
    declared = {rename(name): kind for name, kind in body.declared.items()}
    return Subgraph(operations, [*map(rename, body.outputs)], [*map(rename, body.parameters)], declared=declared)
