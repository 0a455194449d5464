"""Moves a constant Pad into the padding of the Conv or pool that reads it.

Conv pads with zeros, MaxPool with minus infinity. AveragePool pads with zeros too, and must
then count them in its divisor, as it did when they were data.
"""

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer, values_of
from netconv.ir.node import Constant, Node
from netconv.ir.patch import Patch
from netconv.passes.base import Match, Pass, Refusal, Stage

_FILL = {"Conv": 0.0, "AveragePool": 0.0, "MaxPool": -np.inf}


def _match(model: Model, node: Node) -> Match:
    pad = producer(node.inputs[0]) if node.op in _FILL else None
    if pad is None or pad.op != "Pad":
        return None
    layers = [node, pad]
    if pad.attrs.get("mode", "constant") != "constant":
        return Refusal(layers, f"the Pad's mode is {pad.attrs['mode']}")
    if not all(isinstance(tensor, Constant) for tensor in pad.inputs[1:] if tensor.name):
        return Refusal(layers, "the Pad's amounts or value are computed")
    fill = constant_value(optional_input(pad, 2))
    if (0 if fill is None else fill.item()) != _FILL[node.op]:
        return Refusal(layers, f"{node.op} pads with {_FILL[node.op]:g}, and the Pad does not")
    amounts = _amounts(pad)
    if amounts is None or amounts[:, :2].any() or (amounts < 0).any():
        return Refusal(layers, "the Pad crops, or may touch the batch or channel axis")
    if node.attrs.get("auto_pad", "NOTSET").startswith("SAME"):
        return Refusal(layers, "auto_pad decides the padding")
    own = np.array(node.attrs.get("pads", 0))
    total = amounts[:, 2:].ravel() + own
    if node.op != "Conv" and (problem := _pool_problem(node, bool(own.any()), total.tolist())):
        return Refusal(layers, problem)
    if any(tensor is pad.outputs[0] for tensor in node.inputs[1:]):
        return Refusal(layers, "the padded tensor is also the weights")
    attrs = {name: value for name, value in node.attrs.items() if name != "auto_pad"} | {"pads": total.tolist()}
    if node.op == "AveragePool":
        attrs["count_include_pad"] = 1
    patch = Patch(layers)
    return patch.replace(node.outputs[0], patch.add(node.op, [pad.inputs[0], *node.inputs[1:]], attrs))


def _amounts(pad: Node) -> np.ndarray | None:
    """Returns a Pad's amounts, with rows for before and after, and a column for each axis."""
    listed = values_of(pad.inputs[1]).reshape(2, -1)
    axes = constant_value(optional_input(pad, 3))
    if axes is None:
        return np.asarray(listed)
    if pad.inputs[0].shape is None:
        return None
    amounts = np.zeros((2, len(pad.inputs[0].shape)), np.int64)
    amounts[:, axes] = listed
    return amounts


def _pool_problem(pool: Node, has_own_padding: bool, total: list[int]) -> str | None:
    if pool.attrs.get("ceil_mode"):
        return "with ceil_mode, a window that starts in the padding would be dropped"
    if any(tensor.name for tensor in pool.outputs[1:]):
        return "the indices would shift"
    if pool.op == "AveragePool" and has_own_padding and not pool.attrs.get("count_include_pad"):
        return "the divisor counts the Pad's zeros but not the pool's own"
    if any(amount >= size for amount, size in zip(total, pool.attrs["kernel_shape"] * 2, strict=True)):
        return "a pool's padding must be smaller than its window"
    return None


FOLD_PAD = Pass("fold-pad", "Moves a Pad into Conv or a pool, where the result is the same.", Stage.FOLD, _match)
