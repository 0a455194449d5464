"""Merges a sum of linear branches of one input into one Conv, as RepVGG does after training.

    Conv(x, A) + Conv(x, B) + (scale * x + shift) = Conv(x, A + B + scale) + shift

A scale is a depthwise filter of one tap. One of the filters must have every tap and channel that the others read, so
the merged Conv does no more work than that one did, and each output depends on the same inputs as before.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from netconv.ir.graph import constant_value, optional_input, producer, values_of
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, Array
from netconv.ir.windows import Window
from netconv.passes.base import Match, Pass, PassContext, Refusal, Stage, WithContext
from netconv.passes.convolutions import filter_shape, is_depthwise, is_plain
from netconv.passes.fold.affine import AFFINE, data_position, has_constant_parameters, scale_and_shift
from netconv.passes.fold.rounding import swamps


@dataclass(frozen=True)
class _Branch:
    """One operand of the sum, as a convolution."""

    layer: Node | None  # None for the input itself
    weights: Array
    bias: Array
    groups: int
    window: Window

    def taps(self, axis: int) -> range:
        """Returns the positions in the input that the first output reads along an axis."""
        first = -self.window.pads_before[axis]
        return range(first, first + self.window.span(axis, 1), self.window.dilations[axis])

    def covers(self, other: "_Branch") -> bool:
        """Tells whether both give one shape for any input, and this one reads all that the other does."""
        if len(self.weights) != len(other.weights) or other.groups % self.groups:
            return False
        return self.window.strides == other.window.strides and all(
            set(other.taps(axis)) <= set(self.taps(axis)) and self.taps(axis)[-1] - own == other.taps(axis)[-1] - theirs
            for axis, (own, theirs) in enumerate(zip(self.window.pads_after, other.window.pads_after, strict=True))
        )

    def weights_within(self, host: "_Branch") -> Array:
        """Returns the weights in the shape of those of a branch that covers this one."""
        outputs, inputs, *size = self.weights.shape
        rows = np.arange(outputs)[:, None]
        columns = (rows // (outputs // self.groups) * inputs + np.arange(inputs)) % host.weights.shape[1]
        wide = np.zeros((*host.weights.shape[:2], *size))
        wide[rows, columns] = self.weights
        taps = ([host.taps(axis).index(tap) for tap in self.taps(axis)] for axis in range(len(size)))
        whole = np.zeros(host.weights.shape)
        whole[np.ix_(*map(range, wide.shape[:2]), *taps)] = wide
        return whole


def _match(context: PassContext, node: Node) -> Match:
    if node.op not in ("Add", "Sub", "Sum") or len({tensor.name for tensor in node.inputs}) < len(node.inputs):
        return None
    convs = [writer for tensor in node.inputs if (writer := producer(tensor)) and _is_mergeable(writer)]
    operands = _operands_by_source(node) if convs else {}
    for conv in convs:
        branches = {tensor.name: own for tensor in operands[conv.inputs[0].name] if (own := _branch(tensor, conv))}
        # Next to a dense Conv's work, adding its input as a fused residual costs nothing.
        if len(branches) > 1 and (is_depthwise(conv) or sum(own.layer is not None for own in branches.values()) > 1):
            return _merged(context, node, conv.inputs[0], branches)
    return None


def _operands_by_source(node: Node) -> dict[str, list[Tensor]]:
    """Lists each operand under its own name and those of its writer's inputs, so that a wide Sum is searched once."""
    operands = defaultdict(list)
    for operand in node.inputs:
        for source in (operand, *(tensor for writer in operand.inputs for tensor in writer.inputs[:2])):
            operands[source.name].append(operand)
    return operands


def _is_mergeable(node: Node) -> bool:
    """Tells whether the node is a Conv with constant weights, and with padding that is the same at any size."""
    if node.op != "Conv" or (node.attrs.get("auto_pad", "").startswith("SAME") and not is_plain(node, "strides")):
        return False
    return all(isinstance(t, Constant) and t.dtype == FLOAT32 and all(t.shape) for t in node.inputs[1:] if t.name)


def _branch(operand: Tensor, conv: Node) -> _Branch | None:
    """Returns the operand as a convolution of the input of `conv`, if it is one."""
    x, layer = conv.inputs[0], producer(operand)
    if layer and _is_mergeable(layer) and layer.inputs[0] is x:
        weights, bias = values_of(layer.inputs[1]), constant_value(optional_input(layer, 2))
        size = weights.shape[2:]
        window = Window.from_attributes(layer.attrs, size, image=size)  # the image plays no part
        bias = np.zeros(len(weights)) if bias is None else bias
        return _Branch(layer, weights, bias, layer.attrs.get("group", 1), window)
    _, per_group, *taps = filter_shape(conv)
    channels, one_tap = per_group * conv.attrs.get("group", 1), [1] * len(taps)
    affine: tuple[Array, Array] | None = None
    if operand is x:
        layer = None
        affine = np.ones(channels), np.zeros(channels)
    elif layer and layer.op in AFFINE and layer.inputs[data_position(layer)] is x and has_constant_parameters(layer):
        affine = scale_and_shift(layer, 2 + len(taps), 1, channels)
    if affine is None:
        return None
    scale, shift = affine
    return _Branch(layer, scale.reshape(-1, 1, *one_tap), shift, channels, Window.from_attributes({}, one_tap, one_tap))


def _merged(context: PassContext, node: Node, x: Tensor, branches: dict[str, _Branch]) -> Match:
    """`branches` has those operands of the sum that are merged, by name."""
    layers = [*(branch.layer for branch in branches.values() if branch.layer), node]
    convs = [(own.layer, own) for own in branches.values() if own.layer and own.layer.op == "Conv"]
    conv, host = max(convs, key=lambda pair: pair[1].weights.size)  # only the largest can cover the others
    if not all(map(host.covers, branches.values())):
        return Refusal(layers, "no Conv has the shape of the other branches, and all the taps and channels they read")
    if context.options.quantize or context.options.quantize_weights:
        return Refusal(layers, "the merged weights would lose more when they are rounded to integers")
    terms = list(branches.values())
    if node.op == "Sub":
        terms[1] = replace(terms[1], weights=-terms[1].weights, bias=-terms[1].bias)
    with np.errstate(all="ignore"):
        weights = np.asarray(sum(term.weights_within(host) for term in terms), FLOAT32)
        biases = np.array([term.bias for term in terms], np.float64)
        bias = biases.sum(axis=0).astype(FLOAT32)
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return Refusal(layers, "the merged weights would not be finite")
    if swamps(abs(biases).max(axis=0), np.linalg.norm(weights.reshape(len(weights), -1).astype(np.float64), axis=1)):
        return Refusal(layers, "an offset is so large that merging it would change the rounding")
    patch = Patch(layers)
    inputs = [x, patch.constant(f"{conv.name}.weight", weights, instead_of=conv.inputs[1])]
    if bias.any():
        inputs.append(patch.constant(f"{conv.name}.bias", bias, instead_of=optional_input(conv, 2)))
    result = patch.add("Conv", inputs, conv.attrs, name=conv.name)
    if others := [tensor for tensor in node.inputs if tensor.name not in branches]:
        result = patch.add("Sum", [result, *others], name=node.name)
    return patch.replace(node.outputs[0], result)


MERGE_BRANCHES = Pass(
    "merge-branches",
    "Merges a sum of convolutions and scales of one input into one Conv.",
    Stage.FOLD,
    WithContext(_match),
)
