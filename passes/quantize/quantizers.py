"""The layers that quantize an activation: a QuantizeLinear, which may follow a Mul by a factor for each channel."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer, values_of
from netconv.ir.node import Node, Tensor
from netconv.ir.ops.quantization import DEQUANTIZE, QUANTIZE
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, UINT8, Array
from netconv.passes.numerics.ranges import Scaling


@dataclass(frozen=True)
class Quantizer:
    layers: list[Node]
    scaling: Scaling

    @property
    def source(self) -> Tensor:
        return self.layers[0].inputs[0]

    @property
    def result(self) -> Tensor:
        return self.layers[-1].outputs[0]

    @classmethod
    def ending_at(cls, model: Model, node: Node) -> Self | None:
        if node.op != QUANTIZE or node.inputs[0].dtype != FLOAT32 or node.outputs[0].dtype != UINT8:
            return None
        scale, zero = constant_value(node.inputs[1]), constant_value(optional_input(node, 2))
        if scale is None or zero is None or scale.size > 1 or not scale.item() > 0:
            return None
        stretch = producer(node.inputs[0])
        if stretch and model.readers(node.inputs[0]) == 1 and (factors := _factors(stretch)) is not None:
            return cls([stretch, node], Scaling(scale.item(), zero.item(), factors))
        return cls([node], Scaling(scale.item(), zero.item()))

    def finish(self, patch: Patch, stretched: Tensor) -> Patch:
        """Ends a patch that removes these layers, with the QuantizeLinear on a value that has the factors already."""
        node = self.layers[-1]
        return patch.replace(self.result, patch.add(QUANTIZE, [stretched, *node.inputs[1:]], name=node.name))

    def dequantized(self, patch: Patch) -> Tensor:
        """Adds a DequantizeLinear that gives the source's values again, and so undoes the factors too."""
        node, factors = self.layers[-1], self.scaling.factors
        if factors is None:
            return patch.add(DEQUANTIZE, [self.result, *node.inputs[1:]])
        scales = patch.constant(f"{self.source.name}.scales", FLOAT32.type(self.scaling.scale) / factors.ravel())
        zeros = patch.constant(f"{self.source.name}.zeros", np.full(factors.size, self.scaling.zero, UINT8))
        return patch.add(
            DEQUANTIZE, [self.result, scales, zeros], {"axis": len(self.source.shape or ()) - factors.ndim}
        )


def _factors(node: Node) -> Array | None:
    """Returns the positive constants by which a Mul scales the channels of its first input, if that is what it does."""
    values = constant_value(node.inputs[1]) if node.op == "Mul" else None
    shape = node.inputs[0].shape if node.inputs else None
    if values is None or not shape or not 0 < values.ndim < len(shape):
        return None
    return values if values.size == len(values) == shape[-values.ndim] and (values > 0).all() else None


def quantizers_of(model: Model, tensor: Tensor) -> list[Quantizer]:
    near = [*tensor.outputs, *(after for reader in tensor.outputs for after in reader.outputs[0].outputs)]
    found = (Quantizer.ending_at(model, node) for node in near)
    return [quantizer for quantizer in found if quantizer and quantizer.source is tensor]


def rounded_activation(model: Model, patch: Patch, tensor: Tensor, scaling: Scaling, name: str) -> Tensor:
    """Returns the tensor times the factors, quantized and dequantized. It shares a quantizer that is there already."""
    if known := next((each for each in quantizers_of(model, tensor) if each.scaling == scaling), None):
        return patch.add(DEQUANTIZE, [known.result, *known.layers[-1].inputs[1:]])
    if scaling.factors is not None:
        tensor = patch.add("Mul", [tensor, patch.constant(f"{name}.factors", scaling.factors)])
    scale = patch.constant(f"{name}.scale", np.array(scaling.scale, FLOAT32))
    zero = patch.constant(f"{name}.zero", np.array(scaling.zero, UINT8))
    return patch.add(DEQUANTIZE, [patch.add(QUANTIZE, [tensor, scale, zero]), scale, zero])


def is_dequantized(tensor: Tensor) -> bool:
    return (writer := producer(tensor)) is not None and writer.op == DEQUANTIZE


def bounds_of(node: Node | None) -> tuple[float, float] | None:
    """Returns the bounds of a Relu, or of a Clip with constant ones."""
    if node is None or node.op != "Clip":
        return (0, np.inf) if node and node.op == "Relu" else None
    given = optional_input(node, 1), optional_input(node, 2)
    if any(tensor and constant_value(tensor) is None for tensor in given):
        return None
    low, high = (
        float(values_of(t).item()) if t else absent for t, absent in zip(given, (-np.inf, np.inf), strict=True)
    )
    return (low, high) if low <= high else None
