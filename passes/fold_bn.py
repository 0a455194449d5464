"""Folds a per-channel scale and shift into the weights of the linear layer before it.

    scale * (W x + b) + shift = (scale * W) x + (scale * b + shift)

BatchNormalization has scale = gamma / sqrt(variance + epsilon) and shift = beta - scale * mean.
Mul, Div, Add and Sub by a per-channel constant are the same thing. Scale and shift are worked out in float64.
"""

import numpy as np
import onnx_graphsurgeon as gs

from netconv.model.categories import LINEAR
from netconv.model.graph import Model, constant_value, optional_input, producer
from netconv.model.types import FLOAT32, Array
from netconv.passes.base import Match, Pass, Refusal, Rewrite, Stage


def _match(model: Model, node: gs.Node) -> Match:
    is_norm = node.op == "BatchNormalization"
    if not is_norm and node.op not in ("Add", "Div", "Mul", "Sub"):
        return None
    position = 1 if not is_norm and isinstance(node.inputs[0], gs.Constant) else 0
    linear = producer(node.inputs[position])
    if linear is None or linear.op not in LINEAR:
        return Refusal([node], "no convolution or matrix product comes just before it") if is_norm else None
    layers = [linear, node]

    def refuse(reason: str) -> Match:
        # Most arithmetic after a convolution is not a candidate at all, and not worth a line in the log.
        return Refusal(layers, reason) if is_norm else None

    parameters = linear.inputs[1:] + [tensor for index, tensor in enumerate(node.inputs) if index != position]
    if not all(isinstance(tensor, gs.Constant) for tensor in parameters if tensor.name):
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

    def apply() -> None:
        if (scale != 1).any():
            model.set_constant_input(linear, 1, f"{linear.name}.weight", weights)
        if optional_input(linear, 2) is not None or bias.any():
            linear.op = "Gemm" if linear.op == "MatMul" else linear.op
            linear.attrs.pop("beta", None)
            model.set_constant_input(linear, 2, f"{linear.name}.bias", bias)
        result = node.outputs[0]
        model.absorb(linear, [node])
        linear.outputs[0] = result

    return Rewrite(layers, apply, linear.outputs)


def _output_layout(linear: gs.Node) -> tuple[int, int, int] | None:
    """The rank of the layer's output, its channel axis and its number of channels."""
    shape = linear.inputs[1].shape
    if linear.op == "Conv":
        return len(shape), 1, shape[0]
    if linear.op == "ConvTranspose":
        return len(shape), 1, shape[1] * linear.attrs.get("group", 1)
    if linear.op == "Gemm":
        return 2, 1, shape[0 if linear.attrs.get("transB") else 1]
    output = linear.outputs[0].shape
    return None if output is None or len(shape) != 2 else (len(output), len(output) - 1, shape[1])


def _norm_affine(norm: gs.Node, rank: int, axis: int, channels: int) -> tuple[Array, Array] | None:
    if axis != 1 or norm.attrs.get("training_mode") or any(t.shape != (channels,) for t in norm.inputs[1:]):
        return None
    gamma, beta, mean, variance = (tensor.values.astype(np.float64) for tensor in norm.inputs[1:])
    scale = gamma / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return scale, beta - scale * mean


def _arithmetic_affine(node: gs.Node, position: int, rank: int, axis: int, channels: int) -> tuple[Array, Array] | None:
    constant = node.inputs[1 - position].values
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


def _scaled_weights(linear: gs.Node, scale: Array) -> Array:
    weights: Array = linear.inputs[1].values
    if (scale == 1).all():
        return weights
    grouped: Array
    if linear.op == "ConvTranspose":  # [group, input channels, output channels, taps]
        groups = linear.attrs.get("group", 1)
        grouped = weights.reshape(groups, weights.shape[0] // groups, weights.shape[1], -1)
        scale = scale.reshape(groups, 1, -1, 1)
    elif linear.op == "Conv" or linear.attrs.get("transB"):
        grouped, scale = weights.reshape(len(scale), -1), scale[:, None]
    else:
        grouped = weights
    return np.asarray(grouped * scale.astype(FLOAT32)).reshape(weights.shape)


def _new_bias(linear: gs.Node, scale: Array, shift: Array) -> Array:
    bias = constant_value(optional_input(linear, 2))
    own = 0 if bias is None else bias * np.float64(linear.attrs.get("beta", 1))
    return np.asarray(own * scale + shift, FLOAT32)


FOLD_BN = Pass(
    "fold-bn",
    "Folds BatchNormalization and per-channel arithmetic into Conv, ConvTranspose, Gemm or MatMul.",
    Stage.FOLD,
    _match,
)
