"""Elementwise operators, as expressions. A fused group chains the same expressions."""

import functools
from collections.abc import Callable

import numpy as np

from netconv.analysis.bound import BoundTensor, Origin, Step
from netconv.base.errors import UnsupportedError
from netconv.ir.ops.elementwise import ACTIVATION_GRADIENT
from netconv.ir.ops.table import ELEMENTWISE
from netconv.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, NARROW_FLOATS, DType
from netconv.kernels.core.expressions import EXPRESSIONS, SELECTING_ATTRIBUTES
from netconv.kernels.core.formula import (
    VALUE_TYPES,
    Expression,
    OnBits,
    Opcode,
    Scalar,
    Term,
    computed_type,
    literal,
    substitute,
    term,
)
from netconv.kernels.core.formula import operands as views_in
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering

Operands = Callable[[BoundTensor | None], Expression]

# A kernel's arguments must fit in 1,024 bytes.
MOST_OPERANDS = 16
_FROM_BFLOAT16 = "as_float((uint){0} << 16)"
# Rounds a float's bits to the nearest even bfloat16. A NaN stays a NaN.
_TO_BFLOAT16 = "({0} & 0x7FFFFFFF) > 0x7F800000 ? {0} >> 16 | 0x40 : ({0} + 0x7FFF + ({0} >> 16 & 1)) >> 16"
_VARIADIC = ("Max", "Mean", "Min", "Sum")


def apply(op: str, *arguments: Expression, dtype: DType | None = None) -> Term:
    """Applies an operator of EXPRESSIONS. The arguments end with any attributes that its row names."""
    row = EXPRESSIONS[op]
    code = row.integer_code if row.integer_code and arguments[0].dtype.kind != "f" else row.code
    return Term(code, arguments, dtype or arguments[0].dtype, opcode=row.opcode)


def cast(value: Expression, dtype: DType) -> Expression:
    if value.dtype == dtype:
        return value
    if dtype.kind == "b":
        return term("{0} != 0", value, dtype=dtype)
    if dtype == np.float16:
        return Scalar("round_to_half({0})", (value,), dtype)
    if value.dtype.kind == dtype.kind == "f":  # a kernel computes all floats in one type
        return term("{0}", value, dtype=dtype)
    return term(f"({VALUE_TYPES[dtype.name]}){{0}}", value, dtype=dtype)


def _cast_anything(value: Expression, dtype: DType) -> Expression:
    """Casts a value, even a float that the integer type cannot hold.

    C leaves that undefined. Here it behaves as on x86, where the conversion goes through 32 or 64 bits.
    """
    if value.dtype.kind != "f" or dtype.kind not in "iu":
        return cast(value, dtype)
    if np.can_cast(dtype, INT32):
        return cast(term("fabs({0}) < REAL(0x1p31) ? (int){0} : INT_MIN", value, dtype=INT32), dtype)
    signed = cast(term("fabs({0}) < REAL(0x1p63) ? (long){0} : LONG_MIN", value, dtype=INT64), dtype)
    upper_half = "{0} >= REAL(0x1p63) && {0} < REAL(0x1p64) ? (ulong){0} : {1}"
    return term(upper_half, value, signed, dtype=dtype) if dtype == np.uint64 else signed


def _cast(step: Step, operand: Operands) -> Expression:
    value, dtype = operand(step.inputs[0]), step.result.dtype
    if value.dtype == dtype:
        return value
    if isinstance(value, View) and {computed_type(value.dtype), dtype} == {FLOAT32, FLOAT64}:
        code = "to_double_bits({0})" if dtype == FLOAT64 else "from_double_bits({0})"
        return OnBits(code, (value,), dtype, opcode=Opcode.DOUBLE_BITS)
    if value.dtype == BFLOAT16:
        value = Scalar(_FROM_BFLOAT16, (value,))
    if dtype == BFLOAT16:
        return term(_TO_BFLOAT16, term("as_uint(convert_float({0}))", value, dtype=np.dtype(np.uint32)), dtype=dtype)
    return _cast_anything(value, dtype)


def expression_of(step: Step, operand: Operands) -> Expression:
    if step.op in SPECIAL:
        return SPECIAL[step.op](step, operand)
    arguments = [operand(tensor) for tensor in step.inputs]
    if step.op in _VARIADIC:
        return _combine(step, arguments)
    key = f"{step.op}/{step.attrs[SELECTING_ATTRIBUTES[step.op]]}" if step.op in SELECTING_ATTRIBUTES else step.op
    if key not in EXPRESSIONS:
        raise step.operation.error(f"its {SELECTING_ATTRIBUTES[step.op]} is not one that ONNX defines.")
    if step.op == ACTIVATION_GRADIENT:  # no schema says what each takes
        count = 4 if step.attrs["of"] == "Clip" else 2
        if len(arguments) != count or not step.attrs.keys() >= set(EXPRESSIONS[key].attributes):
            raise step.operation.error(f"its inputs and options are not those for {step.attrs['of']}.")
    return apply(
        key, *arguments, *(literal(step.attrs[name]) for name in EXPRESSIONS[key].attributes), dtype=step.result.dtype
    )


def _combine(step: Step, arguments: list[Expression], *, finished: bool = True) -> Expression:
    total = functools.reduce(lambda a, b: apply("Sum" if step.op == "Mean" else step.op, a, b), arguments)
    return apply("Div", total, literal(len(step.inputs))) if step.op == "Mean" and finished else total


def _clip(step: Step, operand: Operands) -> Expression:
    value = operand(step.inputs[0])
    for position, comparison, opcode in ((1, "<", Opcode.AT_LEAST), (2, ">", Opcode.AT_MOST)):
        if bound := step.input(position):
            code = f"{{0}} {comparison} {{1}} ? {{1}} : {{0}}"
            value = term(code, value, operand(bound), dtype=value.dtype, opcode=opcode)
    return value


def _power(step: Step, operand: Operands) -> Expression:
    base, exponent = operand(step.inputs[0]), operand(step.inputs[1])
    given = step.inputs[1]
    power = np.asarray(given.value).item() if given and given.origin == Origin.WEIGHTS and given.size == 1 else None
    if power in (2, 3):
        return term(" * ".join(["{0}"] * int(power)), base, dtype=base.dtype)
    if "f" not in (base.dtype.kind, exponent.dtype.kind):
        return apply("Pow", base, exponent)
    wide = FLOAT64 if FLOAT64 in (base.dtype, exponent.dtype) else FLOAT32
    rounded = _cast_anything(apply("Pow", cast(base, wide), cast(exponent, wide)), step.result.dtype)
    if base.dtype.kind == "f":
        return rounded
    # float32 does not hold every integer.
    return term("{1} == rint({1}) ? integer_power({0}, {1}) : {2}", base, exponent, rounded, dtype=base.dtype)


def per_channel(expression: Expression, rank: int) -> Expression:
    """Lines vectors of one value for each channel up with axis 1."""
    shape = (1,) * max(rank - 2, 0)
    return substitute(expression, {view: view.reshape((view.size, *shape)) for view in views_in(expression)})


def _batch_norm(step: Step, operand: Operands) -> Expression:
    if step.attrs["training_mode"]:
        raise step.operation.error("training mode is not supported.", UnsupportedError)
    assert step.inputs[0] is not None
    x = operand(step.inputs[0])
    gamma, beta, mean, variance = (per_channel(operand(t), len(step.inputs[0].shape)) for t in step.inputs[1:])
    epsilon = step.attrs["epsilon"]
    scale: Expression
    if isinstance(variance, View) and variance.is_constant and variance.dtype != FLOAT64:
        scale = variance.derive(("rsqrt", epsilon), variance.shape, lambda v: (v.astype(np.float64) + epsilon) ** -0.5)
    else:
        scale = term("REAL(1.0) / sqrt({0} + {1})", variance, literal(epsilon))
    return term("({0} - {1}) * ({2} * {3}) + {4}", x, mean, scale, gamma, beta, dtype=x.dtype)


def _bit_cast(step: Step, operand: Operands) -> Expression:
    x, dtype = operand(step.inputs[0]), step.result.dtype
    if any(tensor and tensor.dtype in NARROW_FLOATS for tensor in (step.inputs[0], step.result)):
        raise step.operation.error("16-bit floats are not supported.", UnsupportedError)
    return term(f"as_{VALUE_TYPES[dtype.name]}({{0}})", x, dtype=dtype)


SPECIAL = {"BitCast": _bit_cast, "BatchNormalization": _batch_norm, "Cast": _cast, "Clip": _clip, "Pow": _power}


def _lower(builder: Builder, step: Step) -> None:
    if step.op not in _VARIADIC:
        builder.store(step.result, expression_of(step, builder.operand))
        return
    arguments = [builder.operand(tensor) for tensor in step.inputs]
    while len(arguments) > MOST_OPERANDS:
        part = _combine(step, arguments[:MOST_OPERANDS], finished=False)
        arguments[:MOST_OPERANDS] = [builder.scratch(part, step.result.shape)]
    builder.store(step.result, _combine(step, arguments))


def _lower_cast(builder: Builder, step: Step) -> None:
    """Every kernel widens half as it loads, and rounds to it as it stores. So only the rounding needs a launch."""
    (source,) = step.data_inputs()
    types = source.dtype, step.result.dtype
    if builder.epilogue is None and types == (FLOAT16, FLOAT32):
        builder.define(step.result, builder.view(source))
    elif builder.epilogue is None and types == (FLOAT32, FLOAT16):
        builder.store(step.result, builder.operand(source))
    else:
        _lower(builder, step)


LOWERINGS: dict[str, Lowering] = dict.fromkeys(ELEMENTWISE, _lower) | {"Cast": _lower_cast}
