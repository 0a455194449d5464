"""Reads a layer as a scale and a shift for each channel.

BatchNormalization has scale = gamma / sqrt(variance + epsilon) and shift = beta - scale * mean.
Mul, Div, Add and Sub by a per-channel constant are the same thing. Scale and shift are worked out in float64.
"""

import numpy as np

from netconv.ir.graph import values_of
from netconv.ir.node import Constant, Node
from netconv.ir.types import Array

NORM = "BatchNormalization"
AFFINE = (NORM, "Add", "Div", "Mul", "Sub")


def data_position(node: Node) -> int:
    """Returns which input of an AFFINE layer is the one that it scales and shifts."""
    return 1 if node.op != NORM and isinstance(node.inputs[0], Constant) else 0


def has_constant_parameters(node: Node) -> bool:
    parameters = [tensor for position, tensor in enumerate(node.inputs) if position != data_position(node)]
    return all(isinstance(tensor, Constant) for tensor in parameters) and not any(t.name for t in node.outputs[1:])


def scale_and_shift(node: Node, rank: int, axis: int, channels: int) -> tuple[Array, Array] | None:
    """Returns those of a layer with constant parameters, or None if it does not act on that axis alone."""
    with np.errstate(all="ignore"):
        return _of_norm(node, axis, channels) if node.op == NORM else _of_arithmetic(node, rank, axis, channels)


def _of_norm(norm: Node, axis: int, channels: int) -> tuple[Array, Array] | None:
    if axis != 1 or norm.attrs.get("training_mode") or any(t.shape != (channels,) for t in norm.inputs[1:]):
        return None
    gamma, beta, mean, variance = (values_of(tensor).astype(np.float64) for tensor in norm.inputs[1:])
    scale = gamma / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return scale, beta - scale * mean


def _of_arithmetic(node: Node, rank: int, axis: int, channels: int) -> tuple[Array, Array] | None:
    position = data_position(node)
    constant = values_of(node.inputs[1 - position])
    shape = (1,) * (rank - constant.ndim) + constant.shape
    if len(shape) > rank or shape[axis] != constant.size or constant.size not in (1, channels):
        return None
    values = np.broadcast_to(constant.ravel(), channels).astype(np.float64)
    ones, zeros = np.ones(channels), np.zeros(channels)
    if node.op == "Sub":
        return (ones, -values) if position == 0 else (-ones, values)
    if node.op == "Div":
        return (1 / values, zeros) if position == 0 else None
    return (ones, values) if node.op == "Add" else (values, zeros)
