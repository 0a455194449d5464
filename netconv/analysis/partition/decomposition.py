"""Decomposes the operators that no single segment can run.

One whose size depends on data becomes a search, which fills a buffer of bounded size and gives a count, and steps that
take so many of its entries. One that ONNX defines by a loop becomes that definition.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from netconv.ir.assembly import capture
from netconv.ir.builder import NameBuilder
from netconv.ir.functions import function_body, has_function_body, in_float32
from netconv.ir.operation import Operation, Subgraph, nested
from netconv.ir.ops.record import Kind
from netconv.ir.ops.searches import COORDINATES, DISTINCT, LEADING, POSITIONS, SELECTED, SUPPRESS
from netconv.ir.ops.table import OPERATORS, record_of
from netconv.ir.types import FLOAT32, NARROW_FLOATS, TensorType, labelled

_NEEDS_SEGMENTS = (Kind.DATA_SHAPED, Kind.LOOP, Kind.SEQUENCE)


class _Decomposition(NameBuilder):
    """Builds the steps of one layer. They all have that layer's name, and their tensors have names that no file has."""

    def __init__(self, layer: Operation) -> None:
        super().__init__(next(filter(None, layer.outputs), layer.name))
        self.layer = layer

    def inner_name(self, own: str) -> str:
        return f"{self.prefix}\0{own}"

    def node_name(self, op: str) -> str:
        return self.layer.name

    def output_name(self, node: str, position: int) -> str:
        return self.inner_name(f"{len(self.operations)}:{position}")

    def write(self, position: int, op: str, *inputs: str, **attrs: Any) -> str:
        """Adds the step that computes one of the layer's outputs, which may be omitted."""
        wanted = self.layer.outputs[position] if position < len(self.layer.outputs) else ""
        return self.add_node(op, inputs, attrs, [wanted])[0]

    def found(self, mask: str) -> str:
        """Returns the flat positions of the elements that are not zero."""
        return self.add(LEADING, *self.add_several(2, POSITIONS, mask))

    def along_axis(self) -> tuple[str, int]:
        """Returns the first input and its axis. Without an axis, the operator works on the flattened input."""
        x = self.layer.inputs[0]
        if "axis" in self.layer.attrs:
            return x, self.layer.attrs["axis"]
        return self.add("Reshape", x, self.add("Constant", value=np.array([-1]))), 0


def _non_zero(steps: _Decomposition) -> None:
    (x,) = steps.layer.inputs
    steps.write(0, COORDINATES, steps.found(x), steps.add("Shape", x))


def _compress(steps: _Decomposition) -> None:
    x, axis = steps.along_axis()
    steps.write(0, "Gather", x, steps.found(steps.layer.inputs[1]), axis=axis)


def _suppression(steps: _Decomposition) -> None:
    kept = steps.add(SUPPRESS, *steps.layer.inputs, center_point_box=steps.layer.attrs.get("center_point_box", 0))
    steps.write(0, SELECTED, steps.found(kept), kept)


def _unique(steps: _Decomposition) -> None:
    x, axis = steps.along_axis()
    is_sorted = steps.layer.attrs.get("sorted", 1)
    firsts, groups, sizes, count = steps.add_several(4, DISTINCT, x, axis=axis, sorted=is_sorted)
    indices = steps.write(1, LEADING, firsts, count)
    steps.write(0, "Gather", x, indices, axis=axis)
    steps.write(2, "Identity", groups)
    steps.write(3, LEADING, sizes, count)


_SEARCHES: dict[str, Callable[[_Decomposition], None]] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
    "NonZero": _non_zero,
    "Unique": _unique,
}


def decompose(operation: Operation, opset: int, types: Mapping[str, TensorType]) -> list[Operation] | None:
    """The operations that replace this one, or None if it can stay as it is."""
    if operation.op in _SEARCHES:
        _SEARCHES[operation.op](steps := _Decomposition(operation))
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
    steps = _Decomposition(operation)
    return _renamed(body, operation.name, lambda own: own and given.get(own, steps.inner_name(own))).operations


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
