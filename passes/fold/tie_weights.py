"""Lets a product read an embedding table, in place of a copy of it.

A language model's last layer often shares the table's weights, and exporters write those a second time.
"""

import math

import numpy as np

from netconv.ir.graph import Model, values_of
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.patch import Patch
from netconv.ir.types import Array
from netconv.passes.base import Match, Pass, Stage

_LEAST_SIZE = 1 << 18
_BLOCK = 256  # rows that are compared at a time


def _match(model: Model, node: Node) -> Match:
    if node.op not in ("Gemm", "MatMul") or not _is_large(weights := node.inputs[1]):
        return None
    is_transposed = not node.attrs.get("transB")
    rows = values_of(weights).T if is_transposed else values_of(weights)
    tables = (other.inputs[0] for other in model.graph.nodes if other.op == "Gather" and other.inputs)
    table = next((t for t in tables if _is_large(t) and t is not weights and _are_same(values_of(t), rows)), None)
    if table is None:
        return None
    patch = Patch([node], f"{weights.name!r} repeats {table.name!r}")
    shared = patch.add("Transpose", [table], {"perm": [1, 0]}) if is_transposed else table
    return patch.replace(node.outputs[0], patch.add(node.op, [node.inputs[0], shared, *node.inputs[2:]], node.attrs))


def _is_large(tensor: Tensor) -> bool:
    return isinstance(tensor, Constant) and len(tensor.shape) == 2 and math.prod(tensor.shape) >= _LEAST_SIZE


def _are_same(a: Array, b: Array) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype) or a.dtype.kind != "f":
        return False
    bits = f"u{a.itemsize}"
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(a), _BLOCK))
    return all(np.array_equal(a[block].view(bits), b[block].view(bits)) for block in blocks)


TIE_WEIGHTS = Pass("tie-weights", "Stores an embedding table once where a product repeats it.", Stage.FOLD, _match)
