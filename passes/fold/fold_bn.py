"""Folds a per-channel scale and shift into the weights of the linear layer before it.

    scale * (W x + b) + shift = (scale * W) x + (scale * b + shift)

BatchNormalization has scale = gamma / sqrt(variance + epsilon) and shift = beta - scale * mean.
Mul, Div, Add and Sub by a per-channel constant are the same thing. Scale and shift are worked out in float64.
"""

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer, values_of
from netconv.ir.node import Constant, Node
from netconv.ir.ops.table import LINEAR
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, Array, Shape
from netconv.passes.base import Match, Pass, Refusal, Stage
from netconv.passes.fold.rounding import swamps

_SMALLEST_GAIN = 1e-30


def _match(model: Model, node: Node) -> Match:
    is_norm = node.op == "BatchNormalization"
    if not is_norm and node.op not in ("Add", "Div", "Mul", "Sub"):
        return None
    position = 1 if not is_norm and isinstance(node.inputs[0], Constant) else 0
    linear = producer(node.inputs[position])
    if linear is None or linear.op not in LINEAR:
        return Refusal([node], "no convolution or matrix product comes just before it") if is_norm else None
    layers = [linear, node]

    def refuse(reason: str) -> Match:
        # Most arithmetic after a convolution is not a candidate at all, and not worth a line in the log.
        return Refusal(layers, reason) if is_norm else None

    parameters = linear.inputs[1:] + [tensor for index, tensor in enumerate(node.inputs) if index != position]
    if not all(isinstance(tensor, Constant) for tensor in parameters if tensor.name) or any(
        t.name for t in node.outputs[1:]
    ):
        return refuse("the weights or statistics are not constants")
    if linear.inputs[1].dtype != FLOAT32:
        return refuse(f"rounding the new weights to {linear.inputs[1].dtype} would change the result")
    if (layout := _output_layout(linear)) is None:
        return refuse("the channel axis is not known")
    with np.errstate(all="ignore"):
        affine = _norm_affine(node, *layout) if is_norm else _arithmetic_affine(node, position, *layout)
        if affine is None:
            return refuse("it does not act on the output channels alone")
        scale, shift = affine
        weights, bias = _scaled_weights(linear, scale), _new_bias(linear, scale, shift)
    if linear.op == "MatMul" and bias.any() and layout[0] != 2:
        return refuse("only a product of two matrices can take a bias")
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return Refusal(layers, "the folded weights would not be finite")
    if problem := _precision_loss(linear, scale, shift):
        return Refusal(layers, problem)
    patch = Patch(layers)
    x, old_weights = linear.inputs[:2]
    old_bias = optional_input(linear, 2)
    inputs = [
        x,
        patch.constant(f"{linear.name}.weight", weights, instead_of=old_weights) if (scale != 1).any() else old_weights,
    ]
    if old_bias is not None or bias.any():
        inputs.append(patch.constant(f"{linear.name}.bias", bias, instead_of=old_bias))
    op = "Gemm" if linear.op == "MatMul" and len(inputs) > 2 else linear.op
    attrs = {name: value for name, value in linear.attrs.items() if name != "beta"}
    return patch.replace(node.outputs[0], patch.add(op, inputs, attrs, name=linear.name))


def _precision_loss(linear: Node, scale: Array, shift: Array) -> str | None:
    """Returns why folding would change the rounding too much, if it would.

    A large offset rounds the sum that it is added to, and a model may rely on that.
    """
    with np.errstate(all="ignore"):
        gains = abs(scale * linear.attrs.get("alpha", 1)) * _channel_norms(linear)
        offsets = np.maximum(abs(_new_bias(linear, scale, 0 * shift)), abs(shift))
    if 0 < gains.max(initial=0) < _SMALLEST_GAIN or 0 < abs(scale).max(initial=0) < _SMALLEST_GAIN:
        return "the folded weights would be too small for float32"
    return "an offset is so large that folding it would change the rounding" if swamps(offsets, gains) else None


def _channel_norms(linear: Node) -> Array:
    """Returns the norm of each output channel's weights, which is the size of its sum for inputs of about 1."""
    grouped, shape = _by_channel(linear, values_of(linear.inputs[1]))
    axes = "abcd"[: grouped.ndim]
    kept = "".join(axis for axis, extent in zip(axes, shape, strict=True) if extent != 1)
    return np.asarray(np.sqrt(np.einsum(f"{axes},{axes}->{kept}", grouped, grouped), dtype=np.float64)).ravel()


def _output_layout(linear: Node) -> tuple[int, int, int] | None:
    """Returns the rank of the layer's output, its channel axis and its number of channels."""
    shape = values_of(linear.inputs[1]).shape
    if linear.op == "Conv":
        return len(shape), 1, shape[0]
    if linear.op == "ConvTranspose":
        return len(shape), 1, shape[1] * linear.attrs.get("group", 1)
    output = linear.outputs[0].shape
    if output is None or len(shape) != 2:
        return None
    return len(output), len(output) - 1, shape[0 if linear.attrs.get("transB") else 1]


def _norm_affine(norm: Node, rank: int, axis: int, channels: int) -> tuple[Array, Array] | None:
    if axis != 1 or norm.attrs.get("training_mode") or any(t.shape != (channels,) for t in norm.inputs[1:]):
        return None
    gamma, beta, mean, variance = (values_of(tensor).astype(np.float64) for tensor in norm.inputs[1:])
    scale = gamma / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return scale, beta - scale * mean


def _arithmetic_affine(node: Node, position: int, rank: int, axis: int, channels: int) -> tuple[Array, Array] | None:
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


def _by_channel(linear: Node, weights: Array) -> tuple[Array, Shape]:
    """Returns the weights regrouped, and the shape in which a vector over the output channels lines up with them."""
    if linear.op == "ConvTranspose":  # [group, input channels, output channels, taps]
        groups = linear.attrs.get("group", 1)
        return weights.reshape(groups, weights.shape[0] // groups, weights.shape[1], -1), (groups, 1, -1, 1)
    if linear.op == "Conv" or linear.attrs.get("transB"):
        return weights.reshape(len(weights), -1), (-1, 1)
    return weights, (1, -1)


def _scaled_weights(linear: Node, scale: Array) -> Array:
    weights: Array = values_of(linear.inputs[1])
    if (scale == 1).all():
        return weights
    grouped, shape = _by_channel(linear, weights)
    return np.asarray(grouped * scale.astype(FLOAT32).reshape(shape)).reshape(weights.shape)


def _new_bias(linear: Node, scale: Array, shift: Array) -> Array:
    bias = constant_value(optional_input(linear, 2))
    own = 0 if bias is None else bias * np.float64(linear.attrs.get("beta", 1))
    return np.asarray(own * scale + shift, FLOAT32)


FOLD_BN = Pass(
    "fold-bn",
    "Folds BatchNormalization and per-channel arithmetic into Conv, ConvTranspose, Gemm or MatMul.",
    Stage.FOLD,
    _match,
)
