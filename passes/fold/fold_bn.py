"""Folds a per-channel scale and shift into the weights of the linear layer before it.

    scale * (W x + b) + shift = (scale * W) x + (scale * b + shift)

After a Concat of convolutions, each of them takes its own channels' part.
"""

import itertools
import math

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer, values_of
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.ops.table import LINEAR
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, Array, Shape
from netconv.passes.base import Match, Pass, Refusal, Stage
from netconv.passes.fold.affine import AFFINE, NORM, data_position, has_constant_parameters, scale_and_shift
from netconv.passes.fold.rounding import swamps

_SMALLEST_GAIN = 1e-30


def _match(model: Model, node: Node) -> Match:
    if node.op not in AFFINE:
        return None
    source = producer(node.inputs[data_position(node)])
    linears = _linear_layers(source) if source else []
    if source is None or not linears:
        return Refusal([node], "no convolution or matrix product comes just before it") if node.op == NORM else None
    layers = list(dict.fromkeys([*linears, source, node]))
    affines = _affines(node, linears)
    if isinstance(affines, str):
        # Most arithmetic after a convolution is not a candidate at all, and not worth a line in the log.
        return Refusal(layers, affines) if node.op == NORM else None
    patch = Patch(layers)
    results = []
    for linear, (scale, shift) in zip(linears, affines, strict=True):
        with np.errstate(all="ignore"):
            weights, bias = _scaled_weights(linear, scale), _new_bias(linear, scale, shift)
        if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
            return Refusal(layers, "the folded weights would not be finite")
        if problem := _precision_loss(linear, scale, shift):
            return Refusal(layers, problem)
        results.append(_add_folded(patch, linear, weights if (scale != 1).any() else None, bias))
    if source.op == "Concat":
        return patch.replace(node.outputs[0], patch.add("Concat", results, source.attrs, name=source.name))
    return patch.replace(node.outputs[0], results[0])


def _linear_layers(source: Node) -> list[Node]:
    """Returns the layer itself if it is linear, or else the distinct convolutions whose channels it concatenates."""
    if source.op != "Concat":
        return [source] if source.op in LINEAR else []
    writers = {writer: None for tensor in source.inputs for writer in tensor.inputs}
    if len(writers) < len(source.inputs) or any(writer.op not in ("Conv", "ConvTranspose") for writer in writers):
        return []
    rank = len(source.outputs[0].shape or ())
    return list(writers) if rank and source.attrs["axis"] % rank == 1 else []


def _affines(node: Node, linears: list[Node]) -> list[tuple[Array, Array]] | str:
    """Returns the scale and shift that the node applies to each linear layer's result, or why there are none."""
    parameters = [tensor for linear in linears for tensor in linear.inputs[1:] if tensor.name]
    if not all(isinstance(tensor, Constant) for tensor in parameters) or not has_constant_parameters(node):
        return "the weights or statistics are not constants"
    if (dtype := linears[0].inputs[1].dtype) != FLOAT32:
        return f"rounding the new weights to {dtype} would change the result"
    layouts = [layout for linear in linears if (layout := _output_layout(linear))]
    if len(layouts) < len(linears):
        return "the channel axis is not known"
    rank, axis, _ = layouts[0]
    *starts, channels = itertools.accumulate(count for _, _, count in layouts)
    if (affine := scale_and_shift(node, rank, axis, channels)) is None:
        return "it does not act on the output channels alone"
    scale, shift = affine
    if linears[0].op == "MatMul" and shift.any() and rank != 2:
        return "only a product of two matrices can take a bias"
    return list(zip(np.split(scale, starts), np.split(shift, starts), strict=True))


def _add_folded(patch: Patch, linear: Node, weights: Array | None, bias: Array) -> Tensor:
    """Adds the layer with a new bias, and with new weights if there are any."""
    inputs = list(linear.inputs[:2])
    if weights is not None:
        inputs[1] = patch.constant(f"{linear.name}.weight", weights, instead_of=inputs[1])
    old_bias = optional_input(linear, 2)
    if old_bias is not None or bias.any():
        inputs.append(patch.constant(f"{linear.name}.bias", bias, instead_of=old_bias))
    op = "Gemm" if linear.op == "MatMul" and len(inputs) > 2 else linear.op
    attrs = {name: value for name, value in linear.attrs.items() if name != "beta"}
    return patch.add(op, inputs, attrs, name=linear.name)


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


def _by_channel(linear: Node, weights: Array) -> tuple[Array, Shape]:
    """Returns the weights regrouped, and the shape in which a vector over the output channels lines up with them."""
    if linear.op == "ConvTranspose":  # [group, input channels, output channels, taps]
        groups = linear.attrs.get("group", 1)
        inputs, outputs, *taps = weights.shape
        return weights.reshape(groups, inputs // groups, outputs, math.prod(taps)), (groups, 1, -1, 1)
    if linear.op == "Conv" or linear.attrs.get("transB"):
        return weights.reshape(len(weights), math.prod(weights.shape[1:])), (-1, 1)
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
