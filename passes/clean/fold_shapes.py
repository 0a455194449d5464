"""Shortens the arithmetic that computes a dynamic shape, using what inference knows of its sizes.

Reshape(x, [x.shape[0], 12, 64])  is  Reshape(x, [0, 12, 64])     a 0 copies the input's size
Reshape(x, [n * 4, 64])           is  Reshape(x, [-1, 64])        if x is known to have n * 256 elements
Concat(Unsqueeze(s[0]), Unsqueeze(s[2]))  is  Gather(s, [0, 2])   for s = Shape(x)
"""

import numpy as np

from netconv.ir.graph import Model, producer
from netconv.ir.inference import known_of
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.patch import Patch
from netconv.ir.types import INT64, Dimension, is_symbol
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.clean.idleness import always_fits


def _match(model: Model, node: Node) -> Match:
    return _constant_target(model, node) if node.op == "Reshape" else _gathered(model, node)


def _constant_target(model: Model, node: Node) -> Match:
    x, target = node.inputs
    if (sizes := known_of(model, target).sizes) is None or isinstance(target, Constant) or sizes.ndim != 1:
        return None
    source = known_of(model, x).type.shape or ()
    if node.attrs.get("allowzero") and 0 in sizes:
        return None

    def fixed(axis: int, size: Dimension) -> int:
        return size if isinstance(size, int) else 0 if is_symbol(size) and source[axis : axis + 1] == (size,) else -1

    # Inference may have worked out what a -1 stands for.
    resolved = known_of(model, node.outputs[0]).type.shape or sizes
    values = [fixed(axis, size) for axis, size in enumerate(resolved)]
    # Beside a size that may be 0, a -1 is ambiguous. So a new one may stand only among numbers.
    if values.count(-1) > 1 or 0 in resolved or (-1 in values and 0 in values and sizes[values.index(-1)] != -1):
        return None
    # A -1 takes any size, where the target may have asked for one that does not fit.
    if -1 in values and sizes[values.index(-1)] != -1 and not always_fits(model, node):
        return None
    patch = Patch([node], "its target is the same for every input")
    return patch.replace(node.outputs[0], patch.add("Reshape", [x, patch.constant(f"{node.name}.shape", values)]))


def _gathered(model: Model, node: Node) -> Match:
    """Replaces several layers by one Gather, if they only pick sizes from one Shape."""
    result = node.outputs[0]
    if (sizes := known_of(model, result).sizes) is None or not sizes.size or not all(map(is_symbol, sizes.flat)):
        return None
    shape = _shape_behind(model, node, set(sizes.flat))
    if (
        shape is None
        or result.dtype != INT64
        or producer(shape) is node
        or (shape is node.inputs[0] and node.op != "Concat")
    ):
        return None
    listed = np.asarray(known_of(model, shape).sizes).tolist()
    patch = Patch([node], f"it only picks sizes from {shape.name!r}")
    indices = patch.constant(f"{node.name}.indices", np.vectorize(listed.index, [INT64])(sizes))
    return patch.replace(result, patch.add("Gather", [shape, indices]))


def _shape_behind(model: Model, node: Node, wanted: set[Dimension]) -> Tensor | None:
    """Follows the first inputs back to the output of a Shape that lists all of these sizes."""
    tensor = node.outputs[0]
    while (writer := producer(tensor)) and (sizes := known_of(model, tensor).sizes) is not None and writer.inputs:
        if writer.op == "Shape":
            return tensor if wanted <= set(sizes.flat) else None
        tensor = writer.inputs[0]
    return None


FOLD_SHAPES = Pass("fold-shapes", "Shortens the arithmetic that computes dynamic shapes.", Stage.CLEAN, _match)
