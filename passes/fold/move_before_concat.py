"""Moves an activation or a residual Add from after a Concat of convolutions to each of its inputs.

    f(Concat(a, b)) = Concat(f(a), f(b))        Concat(a, b) + r = Concat(a + r[:n], b + r[n:])

The fusing passes then give that work to the convolutions' kernels, which saves a pass over the whole tensor.
"""

import itertools

from netconv.ir.graph import Model, producer
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.ops.table import ACTIVATIONS, ELEMENTWISE
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32
from netconv.passes.base import Match, Pass, Stage

_MOST_FOLLOWERS = 4  # that are looked through, between a convolution and the Concat


def _match(model: Model, node: Node) -> Match:
    if _is_activation(node):
        return _activated_early(model, [node])
    for value, other in itertools.permutations(node.inputs, 2) if node.op in ("Add", "Mul") else ():
        gate = producer(other)
        if node.op == "Mul" and gate and _is_activation(gate) and gate.inputs[0] is value:
            return _activated_early(model, [gate, node])
        if node.op == "Add" and (patch := _added_early(model, node, value, other)):
            return patch
    return None


def _is_activation(node: Node) -> bool:
    """Tells whether the node applies one and the same function to every element of its first input."""
    parameters = [tensor for tensor in node.inputs[1:] if tensor.name]
    return node.op in ACTIVATIONS and all(isinstance(t, Constant) and set(t.shape) <= {1} for t in parameters)


def _activated_early(model: Model, layers: list[Node]) -> Patch | None:
    """`layers` is an activation, or a gate and the Mul of x * gate(x)."""
    activation, *products = layers
    if (concat := _concat_of_convolutions(model, activation.inputs[0], layers)) is None:
        return None
    patch = _patch(concat, layers)
    parts = []
    for position, part in enumerate(concat.inputs):
        parts.append(_add_copy(patch, activation, position, [part, *activation.inputs[1:]]))
        for product in products:
            parts[-1] = _add_copy(patch, product, position, [part, parts[-1]])
    return patch.replace(layers[-1].outputs[0], patch.add("Concat", parts, concat.attrs, name=concat.name))


def _added_early(model: Model, node: Node, value: Tensor, residual: Tensor) -> Patch | None:
    if residual is value or isinstance(residual, Constant) or not value.shape or residual.shape != value.shape:
        return None
    if (concat := _concat_of_convolutions(model, value, [node])) is None:
        return None
    axis = concat.attrs["axis"]
    extents = [extent for part in concat.inputs if part.shape and isinstance(extent := part.shape[axis], int)]
    if len(extents) < len(concat.inputs):
        return None
    patch = _patch(concat, [node])
    parts = []
    for position, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(extents, initial=0))):
        bounds = {"starts": start, "ends": end, "axes": axis % len(value.shape)}
        piece = patch.add("Slice", [residual, *(patch.constant(f"{node.name}.{k}", [n]) for k, n in bounds.items())])
        parts.append(_add_copy(patch, node, position, [concat.inputs[position], piece]))
    return patch.replace(node.outputs[0], patch.add("Concat", parts, concat.attrs, name=concat.name))


def _concat_of_convolutions(model: Model, value: Tensor, readers: list[Node]) -> Node | None:
    """Returns the Concat that gives only these readers the value, if convolutions compute its inputs for it alone."""
    concat = producer(value)
    if concat is None or concat.op != "Concat" or value.dtype != FLOAT32 or model.escape(value, readers):
        return None
    return concat if all(model.readers(part) == 1 and _follows_convolution(part) for part in concat.inputs) else None


def _follows_convolution(tensor: Tensor, followers: int = _MOST_FOLLOWERS) -> bool:
    writer = producer(tensor)
    if writer and writer.op in ELEMENTWISE and followers:
        return _follows_convolution(writer.inputs[0], followers - 1)
    return writer is not None and writer.op in ("Conv", "ConvTranspose")


def _patch(concat: Node, moved: list[Node]) -> Patch:
    """Makes a patch that lists the inputs' writers too, so that a switch for one of them prevents it."""
    writers = [part.inputs[0] for part in concat.inputs]
    return Patch([*writers, *moved, concat], keeps=writers)


def _add_copy(patch: Patch, layer: Node, position: int, inputs: list[Tensor]) -> Tensor:
    """Adds the layer for the Concat's input at this position. The first copy keeps the layer's name."""
    return patch.add(layer.op, inputs, dict(layer.attrs), name=None if position else layer.name)


MOVE_BEFORE_CONCAT = Pass(
    "move-before-concat",
    "Moves an activation or a residual Add into the convolutions before a Concat.",
    Stage.FOLD,
    _match,
    suits_onnx=False,
)
