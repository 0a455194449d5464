"""Turns an operator that an exporter has decomposed back into that operator.

    LayerNormalization  (x - mean) / sqrt(mean((x - mean)^2) + epsilon) * scale + bias
    Gelu                x/2 * (1 + erf(x / sqrt(2))), or x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3)))
    HardSwish           x * clip(x + 3, 0, 6) / 6, or x * HardSigmoid(x)
    Gemm                MatMul of two matrices, plus a constant

Products match in any order and grouping. The pattern's last layer becomes the new one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer, values_of
from netconv.ir.half import was_float16
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.patch import Patch
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fold.rounding import swamps


class _NoMatchError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatchError


@dataclass
class _Pattern:
    """Walks up from a layer, and collects the layers that it passes."""

    rank: int  # a constant of higher rank would change the result's
    rounding: float  # how far the source's type may have moved a constant, relative to its size
    nodes: dict[str, Node] = field(default_factory=dict)

    def is_near(self, value: float | None, wanted: float) -> bool:
        return value is not None and math.isclose(value, wanted, rel_tol=self.rounding)

    def scalar(self, tensor: Tensor | None) -> float | None:
        value = constant_value(tensor)
        return float(value.item()) if value is not None and value.size == 1 and value.ndim <= self.rank else None

    def source(self, tensor: Tensor, *ops: str) -> Node:
        node = producer(tensor)
        _require(node is not None and node.op in ops)
        assert node is not None
        self.nodes[node.name] = node
        return node

    def offset(self, tensor: Tensor) -> tuple[Tensor, float]:
        """Splits a sum into its computed operand and its constant."""
        first, second = self.source(tensor, "Add").inputs
        other, constant = (second, self.scalar(first)) if isinstance(first, Constant) else (first, self.scalar(second))
        _require(constant is not None)
        return other, constant or 0.0

    def product(self, tensor: Tensor) -> tuple[float, list[Tensor]]:
        """Splits a product into its constant and its other factors. A factor that is read twice is not taken apart."""
        constant = 1.0
        factors = []
        pending = [tensor]
        while pending:
            current = pending.pop()
            node = producer(current) if current is tensor or len(current.outputs) == 1 else None
            second = self.scalar(optional_input(node, 1)) if node is not None else None
            if (value := self.scalar(current)) is not None:
                constant *= value
            elif node is not None and node.op == "Mul" and len(self.nodes) < _LONGEST_PATTERN:
                pending += self.source(current, "Mul").inputs
            elif node is not None and node.op == "Div" and second:
                constant /= second
                pending.append(self.source(current, "Div").inputs[0])
            elif node is not None and node.op == "Pow" and second in (2, 3):
                factors += [self.source(current, "Pow").inputs[0]] * int(second)
            else:
                factors.append(current)
        return constant, factors

    def is_monomial(self, tensor: Tensor, constant: float, x: Tensor, power: int) -> bool:
        found, factors = self.product(tensor)
        return self.is_near(found, constant) and [factor.name for factor in factors] == [x.name] * power


_LONGEST_PATTERN = 16
_FLOAT_ROUNDING = 2e-6
_HALF_ROUNDING = 2.0**-11
_Replacement = tuple[str, Sequence[Tensor], dict[str, Any]]


def _gated(pattern: _Pattern, node: Node, gate_position: int) -> _Replacement:
    constant, factors = pattern.product(node.outputs[0])
    _require(len(factors) == 2)
    x, gated = factors[1 - gate_position], factors[gate_position]
    gate = pattern.source(gated, "Add", "Clip", "HardSigmoid")
    if gate.op == "HardSigmoid":
        is_standard = pattern.is_near(gate.attrs.get("alpha"), 1 / 6) and pattern.is_near(
            gate.attrs.get("beta", 0.5), 0.5
        )
        _require(is_standard and constant == 1 and gate.inputs[0] is x)
        return "HardSwish", [x], {}
    if gate.op == "Clip":
        shifted, shift = pattern.offset(gate.inputs[0])
        bounds = [pattern.scalar(optional_input(gate, position)) for position in (1, 2)]
        _require(shifted is x and [shift, *bounds] == [3, 0, 6] and pattern.is_near(constant, 1 / 6))
        return "HardSwish", [x], {}
    curved, one = pattern.offset(gated)
    curve = pattern.source(curved, "Erf", "Tanh")
    _require(one == 1 and constant == 0.5)
    if curve.op == "Erf":
        _require(pattern.is_monomial(curve.inputs[0], math.sqrt(0.5), x, 1))
        return "Gelu", [x], {}
    slope, factors = pattern.product(curve.inputs[0])
    _require(pattern.is_near(slope, math.sqrt(2 / math.pi)) and len(factors) == 1)
    cubic = [tensor for tensor in pattern.source(factors[0], "Add").inputs if tensor is not x]
    _require(len(cubic) == 1 and pattern.is_monomial(cubic[0], 0.044715, x, 3))
    return "Gelu", [x], {"approximate": "tanh"}


def _mean_of(pattern: _Pattern, tensor: Tensor) -> Tensor:
    """Returns the tensor of which this one is the mean along the last axis."""
    mean = pattern.source(tensor, "ReduceMean")
    axes = constant_value(optional_input(mean, 1))
    last_axes = [[-1]] if mean.inputs[0].shape is None else [[-1], [pattern.rank - 1]]
    _require(axes is not None and axes.tolist() in last_axes and mean.attrs.get("keepdims", 1))
    return mean.inputs[0]


def _layer_norm(pattern: _Pattern, node: Node) -> _Replacement:
    def with_vector(tensor: Tensor, op: str) -> tuple[Tensor, Tensor]:
        other, vector = sorted(pattern.source(tensor, op).inputs, key=lambda operand: isinstance(operand, Constant))
        _require(isinstance(vector, Constant) and vector.values.ndim == 1 and vector.values.size > 1)
        return other, vector

    scaled, *bias = with_vector(node.outputs[0], "Add") if node.op == "Add" else [node.outputs[0]]
    # Without a bias, the pattern ends at the Mul only if no Add will end it.
    _require(bias or not any(reader.op == "Add" and _has_vector(reader) for reader in scaled.outputs))
    normalized, scale = with_vector(scaled, "Mul")
    centered, deviation = pattern.source(normalized, "Div").inputs
    x, mean = pattern.source(centered, "Sub").inputs
    variance, epsilon = pattern.offset(pattern.source(deviation, "Sqrt").inputs[0])
    _require(_mean_of(pattern, mean) is x and pattern.is_monomial(_mean_of(pattern, variance), 1, centered, 2))
    # Where the last axis may be 1, the scale would broadcast the result, which LayerNormalization does not.
    _require(all(vector.shape == (x.shape or [None])[-1:] for vector in (scale, *bias)) and x.dtype != np.float64)
    return "LayerNormalization", [x, scale, *bias], {"epsilon": float(np.float32(epsilon))}


def _has_vector(node: Node) -> bool:
    return any(isinstance(tensor, Constant) and tensor.values.ndim == 1 for tensor in node.inputs)


def _gemm(pattern: _Pattern, node: Node) -> _Replacement:
    product, bias = sorted(pattern.source(node.outputs[0], "Add").inputs, key=lambda t: isinstance(t, Constant))
    a, b = pattern.source(product, "MatMul").inputs
    columns = (b.shape or ())[1:]
    _require(len(a.shape or ()) == 2 and len(columns) == 1 and isinstance(bias, Constant))
    _require(bias.shape in (columns, (1, *columns)))
    _require(not isinstance(b, Constant) or not swamps(values_of(bias), np.linalg.norm(b.values, axis=0)))
    return "Gemm", [a, b, bias], {}


_RECOGNIZERS = (_layer_norm, _gemm, lambda p, node: _gated(p, node, 0), lambda p, node: _gated(p, node, 1))


def _match(model: Model, node: Node) -> Match:
    result = node.outputs[0]
    if node.op not in ("Add", "Div", "Mul") or result.dtype is None or result.dtype.kind != "f":
        return None
    rounding = _HALF_ROUNDING if was_float16(model, node) else _FLOAT_ROUNDING
    for recognize in _RECOGNIZERS:
        pattern = _Pattern(len(result.shape or ()), rounding)
        try:
            op, inputs, attrs = recognize(pattern, node)
        except _NoMatchError:
            continue
        x_rank = len(inputs[0].shape) if inputs[0].shape is not None else None
        if result.shape is None or x_rank in (None, len(result.shape)):
            others = sorted((other for other in pattern.nodes.values() if other is not node), key=model.position)
            patch = Patch([node, *others], f"these make one {op}")
            return patch.replace(result, patch.add(op, inputs, attrs))
    return None


RECOGNIZE = Pass(
    "recognize", "Turns decomposed LayerNorm, GELU, hard-swish and Gemm into one layer.", Stage.FOLD, _match
)
