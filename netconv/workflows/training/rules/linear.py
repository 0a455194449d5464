"""Convolutions, matrix products and pools."""

from typing import Any

from netconv.ir.ops.gradients import CHANNEL_SUMS, DATA_GRADIENT, POOL_GRADIENT, WEIGHT_GRADIENT
from netconv.workflows.training.rules.layer import ForwardLayer, Rule
from netconv.workflows.training.tape import NoGradientError, TapeValue

_WINDOW = ("auto_pad", "dilations", "group", "pads", "strides")


def _window(layer: ForwardLayer) -> dict[str, Any]:
    return {name: value for name, value in layer.operation.attrs.items() if name in _WINDOW}


def _weight_gradient(layer: ForwardLayer, x: TapeValue, dy: TapeValue) -> TapeValue:
    w = layer.inputs[1]
    filters_last = x.then(WEIGHT_GRADIENT, dy, w.shape(), **_window(layer))
    return filters_last.then("Transpose", perm=[w.rank - 1, w.rank - 2, *range(w.rank - 2)])


def _conv(layer: ForwardLayer) -> list[TapeValue]:
    x, w, *_ = layer.inputs
    dy = layer.dy
    dw, db = _weight_gradient(layer, x, dy), dy.then(CHANNEL_SUMS)
    return [dy.then(DATA_GRADIENT, w, x.shape(), **_window(layer)), dw, db]


def _conv_transpose(layer: ForwardLayer) -> list[TapeValue]:
    x, w, *_ = layer.inputs
    dy = layer.dy
    if layer.attrs["auto_pad"].startswith("SAME") or layer.attrs.get("output_shape"):
        raise NoGradientError("its padding follows from auto_pad or output_shape")
    return [dy.then("Conv", w, **_window(layer)), _weight_gradient(layer, dy, x), dy.then(CHANNEL_SUMS)]


def _gemm(layer: ForwardLayer) -> list[TapeValue | None]:
    a, b, *_ = layer.inputs
    c = layer.optional(2)
    dy = layer.dy
    alpha, beta, trans_a, trans_b = (layer.attrs[name] for name in ("alpha", "beta", "transA", "transB"))

    def product(left: TapeValue, right: TapeValue, trans_left: int, trans_right: int) -> TapeValue:
        return left.then("Gemm", right, alpha=alpha, transA=int(trans_left), transB=int(trans_right))

    da = product(b, dy, trans_b, 1) if trans_a else product(dy, b, 0, not trans_b)
    db = product(dy, a, 1, trans_a) if trans_b else product(a, dy, not trans_a, 0)
    return [da, db, c and dy.summed_to(c) * float(beta)]


def _transposed(x: TapeValue) -> TapeValue:
    return x.then("Transpose", perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _matmul(layer: ForwardLayer) -> list[TapeValue]:
    a, b = layer.inputs
    dy = layer.dy
    left, right = a, b
    if b.rank == 1:
        right, dy = b.then("Unsqueeze", [1]), dy.then("Unsqueeze", [-1])
    if a.rank == 1:
        left, dy = a.then("Unsqueeze", [0]), dy.then("Unsqueeze", [-2])
    da = dy.then("MatMul", _transposed(right)).summed_to(left)
    if right.rank == 2:  # one product over all rows, and not one for each item
        db = left.then("Flatten", axis=left.rank - 1).then("Gemm", dy.then("Flatten", axis=-1), transA=1)
    else:
        db = _transposed(left).then("MatMul", dy).summed_to(right)
    return [da if left is a else da.shaped_like(a), db if right is b else db.shaped_like(b)]


def _pool(layer: ForwardLayer) -> list[TapeValue]:
    return [layer.dy.then(POOL_GRADIENT, layer.x, of=layer.op, **layer.operation.attrs)]


RULES: dict[str, Rule] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": _pool,
}
