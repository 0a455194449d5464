"""A weight tensor with all the layers that read it. They are rounded together, so that the file holds it once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, INT8, Array
from netconv.passes.base import Refusal
from netconv.passes.numerics.rounding import Rounded, suits_rows_of_bytes

MULTIPLYING = ("Conv", "Gemm", "MatMul")
# Adds to a patch what rounds this input of a layer.
RoundInput = Callable[[Patch, Node, Tensor], Tensor]


@dataclass(frozen=True)
class Weights:
    constant: Constant
    channel_axis: int  # of the output channels, or of a table's rows
    layers: Sequence[Node]  # the convolutions and products that multiply by it, and the Gathers that take its rows
    transposes: Sequence[Node]  # through which some of the products read it

    @property
    def products(self) -> list[Node]:
        return [layer for layer in self.layers if layer.op in MULTIPLYING]

    @property
    def is_table(self) -> bool:
        return any(layer.op == "Gather" for layer in self.layers)

    @property
    def groups(self) -> int:
        return int(self.layers[0].attrs.get("group", 1))

    @property
    def terms(self) -> int:
        """How many weights an output channel has."""
        return math.prod(self.constant.shape) // self.constant.shape[self.channel_axis]

    @property
    def bias(self) -> Array | None:
        """The bias for each channel, if there is one layer and its bias can be changed."""
        layer, *others = self.layers
        if others or layer.op not in ("Conv", "Gemm") or any(layer.attrs.get(n, 1) != 1 for n in ("alpha", "beta")):
            return None
        channels = self.constant.shape[self.channel_axis]
        given = optional_input(layer, 2)
        values = constant_value(given) if given else np.zeros(channels, FLOAT32)
        return values if values is not None and values.shape == (channels,) else None

    def as_matrix(self, values: Array) -> Array:
        """Arranges values in the weights' shape as [groups, channels, terms]."""
        return np.moveaxis(values, self.channel_axis, 0).reshape(self.groups, -1, self.terms)

    def from_matrix(self, matrix: Array) -> Array:
        return matrix.reshape(self.constant.shape) if self.channel_axis == 0 else matrix[0].T

    def applied(self, values: Array, row: Array) -> Array:
        """Returns what values in the weights' shape make of one input, which is [groups, terms], for each channel."""
        return np.asarray(np.einsum("gct,gt->gc", self.as_matrix(values), row).ravel())

    def patch(self, reason: str, rounded: Rounded, shift: Array | None, round_input: RoundInput | None = None) -> Patch:
        """Gives each layer the rounded weights, and adds `shift` to each output channel where that is cheap."""
        patch = Patch([*self.transposes, *self.layers], reason)
        name = self.constant.name
        stored = [patch.constant(f"{name}.codes", rounded.codes), patch.constant(f"{name}.scales", rounded.scales)]
        if rounded.codes.dtype == INT8:  # ONNX Runtime's exact integer products need the zero points written out
            stored.append(patch.constant(f"{name}.zeros", np.zeros(rounded.scales.shape, INT8)))
        results: dict[str, Tensor] = {}  # one layer may read another
        for layer in self.layers:
            inputs = [results.get(tensor.name, tensor) for tensor in layer.inputs]
            if round_input:
                inputs[0] = round_input(patch, layer, inputs[0])
            position = _position(layer)
            inputs[position] = patch.add(DEQUANTIZE, stored, rounded.attributes)
            if layer.inputs[position] is not self.constant:
                inputs[position] = patch.add("Transpose", [inputs[position]], {"perm": [1, 0]})
            if shift is not None and (bias := self.bias) is not None:
                corrected = (bias + shift).astype(FLOAT32)
                inputs[2:] = [patch.constant(f"{layer.name}.bias", corrected, instead_of=optional_input(layer, 2))]
            result = patch.add(layer.op, inputs, layer.attrs, name=layer.name)
            if shift is not None and layer.op == "MatMul":
                result = patch.add("Add", [result, patch.constant(f"{layer.name}.bias", shift.astype(FLOAT32))])
            patch.replace(layer.outputs[0], result)
            results[layer.outputs[0].name] = result
        return patch


def weights_of(model: Model, node: Node, least_size: int = 1) -> Weights | Refusal | None:
    """Finds the float32 weights of a convolution, a product or a Gather of rows, or says why they must stay."""
    constant = _constant_of(node)
    if constant is None or constant.dtype != FLOAT32 or math.prod(constant.shape) < least_size:
        return None
    if node.op != "Conv" and len(constant.shape) != 2:
        return None if node.op == "Gather" else Refusal([node], "its weights are no single matrix")
    transposes = [reader for reader in constant.outputs if _is_transpose(reader)]
    tensors = [constant, *(transpose.outputs[0] for transpose in transposes)]
    readers = [reader for tensor in tensors for reader in tensor.outputs]
    layers = sorted((reader for reader in readers if reader not in transposes), key=model.position)
    is_read_outside = any(model.readers(tensor) > len(tensor.outputs) for tensor in tensors)
    if is_read_outside or len(set(layers)) < len(layers) or any(_constant_of(n) is not constant for n in layers):
        return Refusal([node], "its weights are also read as something other than weights")
    if len({(_channel_axis(layer, constant), layer.attrs.get("group", 1)) for layer in layers}) > 1:
        return Refusal([node], "another layer reads its weights along other axes")
    if not np.isfinite(constant.values).all():
        return Refusal([node], "some of its weights are not finite")
    weights = Weights(constant, _channel_axis(node, constant), layers, transposes)
    if weights.is_table and not suits_rows_of_bytes(constant.values):
        return Refusal([node], "its table's largest values would leave too few digits for the others")
    return weights


def _constant_of(node: Node) -> Constant | None:
    if node.op not in MULTIPLYING and (node.op != "Gather" or node.attrs.get("axis")):
        return None
    tensor = node.inputs[_position(node)]
    if node.op != "Gather" and (writer := producer(tensor)) and _is_transpose(writer):
        tensor = writer.inputs[0]
    return tensor if isinstance(tensor, Constant) else None


def _position(layer: Node) -> int:
    return 0 if layer.op == "Gather" else 1


def _is_transpose(node: Node) -> bool:
    is_matrix = node.op == "Transpose" and len(node.inputs[0].shape or ()) == 2
    return is_matrix and list(node.attrs.get("perm") or [1, 0]) == [1, 0]


def _channel_axis(layer: Node, constant: Constant) -> int:
    axis = 0 if layer.op in ("Conv", "Gather") or layer.attrs.get("transB") else 1
    return axis if layer.inputs[_position(layer)] is constant else 1 - axis
