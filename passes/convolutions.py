"""Kinds of convolution that passes look for."""

from netconv.ir.graph import producer
from netconv.ir.node import Constant, Node
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.types import Shape

_NEUTRAL = {"dilations": 1, "pads": 0, "strides": 1}


def filter_shape(node: Node) -> Shape:
    """Returns the shape of a Conv's constant weights, which may be quantized. It is empty for any other node."""
    if node.op != "Conv":
        return ()
    source = producer(node.inputs[1])
    weights = source.inputs[0] if source and source.op == DEQUANTIZE else node.inputs[1]
    return weights.shape if isinstance(weights, Constant) else ()


def is_plain(node: Node, *attributes: str) -> bool:
    """Tells whether these attributes all have their neutral values."""
    return all(value == _NEUTRAL[name] for name in attributes for value in node.attrs.get(name, ()))


def is_depthwise(node: Node) -> bool:
    groups = node.attrs.get("group", 1)
    return groups > 1 and filter_shape(node)[:2] == (groups, 1)


def is_pointwise(node: Node) -> bool:
    return set(filter_shape(node)[2:]) == {1} and node.attrs.get("group", 1) == 1 and is_plain(node, "strides", "pads")
