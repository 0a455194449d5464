"""Activations, products and convolutions that ONNX Runtime's optimizer has fused."""

from collections.abc import Sequence

from netconv.ir.node import Tensor
from netconv.passes.expand.contrib_layer import ContribLayer, Expansion, require

_PLAIN = ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")
_PARAMETERS = dict.fromkeys(_PLAIN, ()) | {
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
}


def _gelu(approximate: str) -> Expansion:
    def expand(layer: ContribLayer) -> Sequence[Tensor]:
        x = layer.input(0)
        bias = layer.optional(1)
        if bias is None:
            return [layer.add_alone("Gelu", x, approximate=approximate)]
        return [layer.rounded(layer.add("Gelu", layer.plus(x, bias), approximate=approximate))]

    return expand


def _quick_gelu(layer: ContribLayer) -> Sequence[Tensor]:
    x = layer.input(0)
    alpha = layer.option("alpha", 1.702)
    scaled = x if alpha == 1 else layer.add("Mul", x, layer.number(alpha, x))
    return [layer.rounded(layer.add("Mul", x, layer.add("Sigmoid", scaled)))]


def _conv(layer: ContribLayer) -> Sequence[Tensor]:
    options = layer.options("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    x = layer.input(0)
    activation, values = layer.option("activation", ""), layer.option("activation_params", [])
    y = layer.plus(layer.add("Conv", x, layer.input(1), layer.optional(2), **options), layer.optional(3))
    if activation == "Clip" and len(values) == 2:
        return [layer.rounded(layer.add("Clip", y, *(layer.number(bound, x) for bound in values)))]
    names = _PARAMETERS.get(activation)
    require(
        not activation or (names is not None and len(names) == len(values)), f"its activation is {activation}{values}"
    )
    return [layer.rounded(layer.add(activation, y, **dict(zip(names or (), values, strict=True))) if activation else y)]


def _gemm(layer: ContribLayer) -> Sequence[Tensor]:
    options = layer.options("alpha", "beta", "transA", "transB")
    activation = layer.option("activation")
    require(activation in _PARAMETERS, f"its activation is {activation}")
    given = layer.options("activation_alpha", "activation_beta", "activation_gamma")
    values = {name: given[f"activation_{name}"] for name in _PARAMETERS[activation] if f"activation_{name}" in given}
    y = layer.add("Gemm", layer.input(0), layer.input(1), layer.optional(2), **options)
    return [layer.rounded(layer.add(activation, y, **values))]


def _matmul(layer: ContribLayer) -> Sequence[Tensor]:
    alpha = layer.option("alpha", 1.0)
    add = layer.add_alone if alpha == 1 else layer.add

    def operand(x: Tensor, side: str) -> Tensor:
        swaps, moves_first = layer.option(f"trans{side}", 0), layer.option(f"transBatch{side}", 0)
        if not (swaps or moves_first) or layer.rank(x) < 2:
            return x
        *batch, rows, columns = range(layer.rank(x))
        *batch, rows = (*batch[1:], rows, 0) if moves_first and batch else (*batch, rows)
        return add("Transpose", x, perm=[*batch, columns, rows] if swaps else [*batch, rows, columns])

    y = add("MatMul", operand(layer.input(0), "A"), operand(layer.input(1), "B"))
    return [y if alpha == 1 else layer.rounded(layer.add("Mul", y, layer.number(alpha, layer.input(0))))]


EXPANSIONS: dict[str, Expansion] = {
    "BiasGelu": _gelu("none"),
    "FastGelu": _gelu("tanh"),
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Gelu": _gelu("none"),
    "QuickGelu": _quick_gelu,
    "TransposeMatMul": _matmul,
}
