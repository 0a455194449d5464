"""Elementwise operators. Each formula mirrors its row in the kernels' expression table."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from netconv.ir.ops.record import Batch, Call, Evaluation, Kind, NotKnownError, Operator
from netconv.ir.ops.shapes import broadcast, like_input, product
from netconv.ir.sizes.size import varies
from netconv.ir.types import FLOAT32, INT32, INT64, Array, Dimension, Dimensions, DType, is_symbol

Formula = Callable[..., Any]
_erfc = np.vectorize(math.erfc, otypes=[float])


def widened(values: Array) -> Array:
    """Converts float16 values to float32, in which they are computed."""
    return values.astype(FLOAT32) if values.dtype == np.float16 else values


def _broadcast(call: Call) -> list[Dimensions]:
    return [broadcast(*map(call.dims, range(len(call.inputs))))]


def _evaluation(formula: Formula, attributes: tuple[str, ...]) -> Evaluation:
    return lambda call: np.asarray(formula(*map(widened, call.values()), *(call.attrs[name] for name in attributes)))


def _arithmetic(
    name: str, formula: Formula, *attributes: str, on_sizes: Formula | None = None, on_numbers: Formula | None = None
) -> Operator:
    """Makes the record of an elementwise operator, whose `formula` takes the inputs and then the attributes.

    The other two formulas take single elements of shape arithmetic: `on_sizes` those that are not all numbers, and
    `on_numbers` numbers of which some vary.
    """

    def sizes(call: Call) -> Array:
        def element(*operands: Dimension) -> Any:
            if any(map(varies, operands)):
                return (on_numbers or formula)(*operands)
            if all(isinstance(operand, int) for operand in operands):
                return np.asarray(formula(*map(np.asarray, operands))).astype(call.result_dtype).item()
            return on_sizes and on_sizes(*operands)

        return np.asarray(
            np.frompyfunc(element, len(call.inputs), 1)(*map(call.sizes, range(len(call.inputs)))), object
        )

    evaluate = _evaluation(formula, attributes)
    return Operator(name, Kind.ELEMENTWISE, shape=_broadcast, evaluate=evaluate, sizes=on_sizes and sizes)


def _activation(name: str, formula: Formula, *attributes: str) -> Operator:
    return Operator(name, Kind.ACTIVATION, shape=like_input, evaluate=_evaluation(formula, attributes))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return np.asarray(x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
    return np.asarray(x * _erfc(-x / math.sqrt(2)) / 2)


def _clip(call: Call) -> Array:
    x = call.value()
    for position, exceeds in ((1, np.less), (2, np.greater)):
        if call.has(position):
            bound = call.value(position).reshape(())
            x = np.where(exceeds(x, bound), bound, x)
    return x


def divide(a: Array, b: Array) -> Array:
    """Divides as the kernels do. Integers round towards zero, and give 0 for a divisor of 0."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(base: Array, exponent: Array) -> Array:
    rounded = np.power(base, exponent, dtype=np.float64)
    if base.dtype.kind == "f":
        return np.asarray(rounded)
    whole = exponent.astype(INT64)
    wrapped = np.power(base.astype(INT64), np.where(whole < 0, whole & 1, whole))
    exact = np.where((whole < 0) & (abs(base) != 1), 0, wrapped)
    return np.where(exponent == np.rint(exponent), exact, cast(rounded.astype(FLOAT32), base.dtype))


def _shift(x: Array, bits: Array, direction: str) -> Array:
    is_in_range = (bits >= 0) & (bits < 8 * x.itemsize)
    beyond = 0 if direction == "LEFT" else -(x < 0).astype(x.dtype)
    return np.where(is_in_range, x << bits if direction == "LEFT" else x >> bits, beyond)


def cast(x: Array, dtype: DType) -> Array:
    """Casts as the kernels do.

    ONNX leaves open a float that no integer holds; it goes through 32 or 64 bits, as on x86.
    """
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    x = widened(x)
    through = np.iinfo(INT32 if np.can_cast(dtype, INT32) else INT64)
    signed = np.where(abs(x) < -float(through.min), x, through.min).astype(through.dtype).astype(dtype)
    return np.where((x >= 2.0**63) & (x < 2.0**64), x.astype(dtype), signed) if dtype == np.uint64 else signed


def _cast_sizes(call: Call) -> Array:
    if call.result_dtype not in (INT32, INT64):
        raise NotKnownError
    sizes = call.sizes(0)
    if any(isinstance(size, int) and abs(size) > np.iinfo(call.result_dtype).max for size in sizes.flat):
        raise NotKnownError
    return np.asarray(np.frompyfunc(lambda size: size + 0 if isinstance(size, int) else size, 1, 1)(sizes), object)


def _equal_sizes(a: Dimension, b: Dimension) -> bool | None:
    """Compares sizes, if the answer is known. No size is negative, and PyTorch's `expand` asks whether one is -1."""
    if is_symbol(a) and a == b:
        return True
    is_negative = any(isinstance(size, int) and size < 0 for size in (a, b))
    return False if is_negative and (is_symbol(a) or is_symbol(b)) else None


def _divide_sizes(a: int, b: int) -> int:
    if a < 0 or b < 1:
        raise NotKnownError
    return a // b


def _choose_size(choice: bool | None, a: Dimension, b: Dimension) -> Dimension:
    return None if choice is None else a if choice else b


def _batch_norm(call: Call) -> Array:
    if call.attrs["training_mode"]:
        raise NotKnownError
    x, *statistics = map(widened, call.values())
    gamma, beta, mean, variance = (vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in statistics)
    return np.asarray((x - mean) * (gamma / np.sqrt(variance + call.attrs["epsilon"])) + beta)


def _folded(formula: Formula) -> Formula:
    return lambda *operands: functools.reduce(formula, operands)


_RECORDS = [
    _arithmetic("Abs", np.abs),
    _arithmetic("Acos", np.arccos),
    _arithmetic("Acosh", np.arccosh),
    _arithmetic("Add", np.add, on_sizes=lambda a, b: a if b == 0 else b if a == 0 else None, on_numbers=operator.add),
    _arithmetic("And", np.logical_and),
    _arithmetic("Asin", np.arcsin),
    _arithmetic("Asinh", np.arcsinh),
    _arithmetic("Atan", np.arctan),
    _arithmetic("Atanh", np.arctanh),
    Operator("BatchNormalization", Kind.ELEMENTWISE, evaluate=_batch_norm, batch=Batch.OTHER_AXES, along=lambda _: [1]),
    Operator("BitCast", Kind.ELEMENTWISE, evaluate=lambda call: call.value().view(call.result_dtype)),
    _arithmetic("BitShift", _shift, "direction"),
    _arithmetic("BitwiseAnd", np.bitwise_and),
    _arithmetic("BitwiseNot", np.invert),
    _arithmetic("BitwiseOr", np.bitwise_or),
    _arithmetic("BitwiseXor", np.bitwise_xor),
    *(
        Operator(
            name,
            Kind.ELEMENTWISE,
            shape=like_input,
            evaluate=lambda call: cast(call.value(), call.result_dtype),
            sizes=_cast_sizes,
        )
        for name in ("Cast", "CastLike")
    ),
    _arithmetic("Ceil", np.ceil),
    _activation("Celu", lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x / alpha)), "alpha"),
    Operator("Clip", Kind.ACTIVATION, shape=like_input, evaluate=_clip),
    _arithmetic("Cos", np.cos),
    _arithmetic("Cosh", np.cosh),
    _arithmetic("Div", divide, on_sizes=lambda a, b: a if b == 1 else None, on_numbers=_divide_sizes),
    _activation("Elu", lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), "alpha"),
    _arithmetic("Equal", np.equal, on_sizes=_equal_sizes, on_numbers=operator.eq),
    _arithmetic("Erf", np.vectorize(math.erf, otypes=[float])),
    _arithmetic("Exp", np.exp),
    _arithmetic("Expm1", np.expm1),
    _arithmetic("Floor", np.floor),
    _activation("Gelu", _gelu, "approximate"),
    _arithmetic("Greater", np.greater),
    _arithmetic("GreaterOrEqual", np.greater_equal),
    _activation("HardSigmoid", lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), "alpha", "beta"),
    _activation("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    _arithmetic(
        "IsInf", lambda x, low, high: np.isinf(x) & np.where(x < 0, low, high), "detect_negative", "detect_positive"
    ),
    _arithmetic("IsNaN", np.isnan),
    _activation("LeakyRelu", lambda x, alpha: np.where(x < 0, x * alpha, x), "alpha"),
    _arithmetic("Less", np.less),
    _arithmetic("LessOrEqual", np.less_equal),
    _arithmetic("Log", np.log),
    _arithmetic("Log1p", np.log1p),
    _arithmetic("Max", _folded(np.maximum)),
    _arithmetic("Mean", lambda *operands: _folded(np.add)(*operands) / len(operands)),
    _arithmetic("Min", _folded(np.minimum)),
    _activation("Mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
    _arithmetic("Mod", lambda a, b, fmod: np.fmod(a, b) if fmod else np.mod(a, b), "fmod"),
    _arithmetic("Mul", np.multiply, on_sizes=lambda a, b: product([a, b]), on_numbers=operator.mul),
    _arithmetic("Neg", np.negative),
    _arithmetic("Not", np.logical_not),
    _arithmetic("Or", np.logical_or),
    _activation("PRelu", lambda x, slope: np.where(x < 0, x * slope, x)),
    _arithmetic("Pow", _power),
    _arithmetic("Reciprocal", np.reciprocal),
    _activation("Relu", lambda x: np.where(x < 0, 0, x)),
    _arithmetic("Round", np.rint),
    _activation("Selu", lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(x)), "alpha", "gamma"),
    _arithmetic(
        "Shrink", lambda x, limit, bias: np.select([x < -limit, x > limit], [x + bias, x - bias]), "lambd", "bias"
    ),
    _activation("Sigmoid", _sigmoid),
    _arithmetic("Sign", np.sign),
    _arithmetic("Sin", np.sin),
    _arithmetic("Sinh", np.sinh),
    _activation("Softplus", lambda x: np.logaddexp(x, 0)),
    _activation("Softsign", lambda x: x / (1 + abs(x))),
    _arithmetic("Sqrt", np.sqrt),
    _arithmetic("Sub", np.subtract, on_sizes=lambda a, b: a if b == 0 else None, on_numbers=operator.sub),
    _arithmetic("Sum", _folded(np.add)),
    _activation("Swish", lambda x, alpha: x * _sigmoid(alpha * x), "alpha"),
    _arithmetic("Tan", np.tan),
    _activation("Tanh", np.tanh),
    _activation("ThresholdedRelu", lambda x, alpha: np.where(x > alpha, x, 0), "alpha"),
    _arithmetic("Where", np.where, on_sizes=_choose_size, on_numbers=_choose_size),
    _arithmetic("Xor", np.logical_xor),
]
OPERATORS = [replace(record, batch=record.batch or Batch.BROADCAST) for record in _RECORDS]
# netconv's own: dy, the input or the output of a layer whose type is `of`, and any bounds -> dx
ACTIVATION_GRADIENT = "netconv.ActivationGradient"
OPERATORS.append(Operator(ACTIVATION_GRADIENT, Kind.ACTIVATION, shape=_broadcast, result_type=FLOAT32))
