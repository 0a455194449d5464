"""The elementwise operators, as one table of OpenCL C.

{0}, {1} and {2} are the inputs, followed by the attributes that a row names. A row with fewer
placeholders than inputs is applied from left to right, as Sum and Max need. Comparisons are
written so that NaN passes through, as it does in PyTorch. Literals are written REAL(0.5), with all of a
double's digits, so that a row serves both float and double.
"""

from dataclasses import dataclass

from netconv.ir.ops.elementwise import ACTIVATION_GRADIENT
from netconv.kernels.core.formula import Opcode


@dataclass(frozen=True)
class Row:
    code: str
    attributes: tuple[str, ...] = ()
    integer_code: str | None = None  # where integers need other code than floats
    opcode: Opcode = Opcode.OTHER


# Division by zero, and of the lowest integer by -1, traps on CPU devices and would end the process.
_MINUS_ONE = "({1} < 0 && {1} == -1)"
_REMAINDER = f"{{1}} == 0 || {_MINUS_ONE} ? 0 : {{0}} % {{1}}"
_SOFTPLUS = "(fmax({0}, REAL(0.0)) + log1p(exp(-fabs({0}))))"

# A key with a slash is a form of the operator that one of its attributes selects.
EXPRESSIONS = {
    "Abs": Row("fabs({0})", integer_code="abs({0})"),
    "Acos": Row("acos({0})"),
    "Acosh": Row("acosh({0})"),
    "Add": Row("{0} + {1}", opcode=Opcode.ADD),
    "And": Row("{0} && {1}"),
    "Asin": Row("asin({0})"),
    "Asinh": Row("asinh({0})"),
    "Atan": Row("atan({0})"),
    "Atanh": Row("atanh({0})"),
    "BitShift/LEFT": Row("{1} < 0 || {1} >= 8 * sizeof({0}) ? 0 : {0} << {1}"),
    "BitShift/RIGHT": Row("{1} < 0 || {1} >= 8 * sizeof({0}) ? -({0} < 0) : {0} >> {1}"),
    "BitwiseAnd": Row("{0} & {1}"),
    "BitwiseNot": Row("~{0}"),
    "BitwiseOr": Row("{0} | {1}"),
    "BitwiseXor": Row("{0} ^ {1}"),
    "Ceil": Row("ceil({0})"),
    "Celu": Row("{0} > REAL(0.0) ? {0} : {1} * expm1({0} / {1})", ("alpha",)),
    "Cos": Row("COSINE({0})"),
    "Cosh": Row("cosh({0})"),
    "Div": Row("QUOTIENT({0}, {1})", integer_code=f"{{1}} == 0 ? 0 : {_MINUS_ONE} ? -{{0}} : {{0}} / {{1}}"),
    "Elu": Row("{0} > REAL(0.0) ? {0} : {1} * expm1({0})", ("alpha",)),
    "Equal": Row("{0} == {1}"),
    "Erf": Row("erf({0})"),
    "Exp": Row("exp({0})"),
    "Expm1": Row("expm1({0})"),
    "Floor": Row("floor({0})"),
    "Gelu/none": Row("{0} * normal_cdf({0})"),
    "Gelu/tanh": Row("{0} * sigmoid(REAL(1.5957691216057308) * ({0} + REAL(0.044715) * {0} * {0} * {0}))"),
    "Greater": Row("{0} > {1}"),
    "GreaterOrEqual": Row("{0} >= {1}"),
    "HardSigmoid": Row("UNIT_CLAMP({1} * {0} + {2})", ("alpha", "beta")),
    "HardSwish": Row("{0} * UNIT_CLAMP({0} * (REAL(1.0) / REAL(6.0)) + REAL(0.5))"),
    "IsInf": Row("isinf({0}) && ({0} < REAL(0.0) ? {1} : {2}) != REAL(0.0)", ("detect_negative", "detect_positive")),
    "IsNaN": Row("isnan({0})"),
    "LeakyRelu": Row("{0} < REAL(0.0) ? {0} * {1} : {0}", ("alpha",)),
    "Less": Row("{0} < {1}"),
    "LessOrEqual": Row("{0} <= {1}"),
    "Log": Row("log({0})"),
    "Log1p": Row("log1p({0})"),
    "Max": Row("{0} > {1} || {0} != {0} ? {0} : {1}"),
    "Min": Row("{0} < {1} || {0} != {0} ? {0} : {1}"),
    "Mish": Row(f"{{0}} * tanh{_SOFTPLUS}"),
    "Mod/0": Row("FLOORED_FMOD({0}, {1})", integer_code=f"FLOORED(({_REMAINDER}), {{1}})"),
    "Mod/1": Row("fmod({0}, {1})", integer_code=_REMAINDER),
    "Mul": Row("{0} * {1}", opcode=Opcode.MULTIPLY),
    "Neg": Row("-{0}"),
    "Not": Row("!{0}"),
    "Or": Row("{0} || {1}"),
    "PRelu": Row("{0} < 0 ? {0} * {1} : {0}"),
    "Pow": Row("pow({0}, {1})", integer_code="integer_power({0}, {1})"),
    "Reciprocal": Row("RECIPROCAL({0})"),
    "Relu": Row("{0} < REAL(0.0) ? REAL(0.0) : {0}", integer_code="{0} < 0 ? 0 : {0}", opcode=Opcode.RELU),
    "Round": Row("rint({0})"),
    "Selu": Row("{2} * ({0} > REAL(0.0) ? {0} : {1} * expm1({0}))", ("alpha", "gamma")),
    "Shrink": Row("{0} < -{1} ? {0} + {2} : {0} > {1} ? {0} - {2} : REAL(0.0)", ("lambd", "bias")),
    "Sigmoid": Row("sigmoid({0})"),
    "Sign": Row("{0} != {0} ? {0} : sign({0})", integer_code="({0} > 0) - ({0} < 0)"),
    "Sin": Row("SINE({0})"),
    "Sinh": Row("sinh({0})"),
    "Softplus": Row(f"{{0}} != {{0}} ? {{0}} : {_SOFTPLUS}"),
    "Softsign": Row("{0} / (REAL(1.0) + fabs({0}))"),
    "Sqrt": Row("ROOT({0})"),
    "Sub": Row("{0} - {1}"),
    "Sum": Row("{0} + {1}", opcode=Opcode.ADD),
    "Swish": Row("{0} * sigmoid({1} * {0})", ("alpha",)),
    "Tan": Row("TANGENT({0})"),
    "Tanh": Row("tanh({0})"),
    "ThresholdedRelu": Row("{0} > {1} ? {0} : REAL(0.0)", ("alpha",)),
    "Where": Row("{0} ? {1} : {2}"),
    "Xor": Row("!{0} != !{1}"),
}

# The gradient of an operator's input. {0} is that of its output, and {1} its input or its output,
# as `netconv/workflows/training/rules/elementwise.py` lists them.
_GELU_GATE = "sigmoid(REAL(1.5957691216057308) * ({1} + REAL(0.044715) * {1} * {1} * {1}))"
_SWISH_GATE = "sigmoid({2} * {1})"
_MISH_GATE = f"tanh{_SOFTPLUS.format('{1}')}"
_GRADIENTS = {
    "Abs": Row("{0} * sign({1})"),
    "Celu": Row("{1} > REAL(0.0) ? {0} : {0} * ({1} / {2} + REAL(1.0))", ("alpha",)),
    "Clip": Row("{1} > {2} && {1} < {3} ? {0} : REAL(0.0)"),
    "Elu": Row("{1} > REAL(0.0) ? {0} : {0} * {2} * exp({1})", ("alpha",)),
    "Erf": Row("{0} * REAL(1.1283791670955126) * activation_exp(-{1} * {1})"),
    "Gelu/none": Row(
        "{0} * (normal_cdf({1}) + REAL(0.3989422804014327) * {1} * activation_exp(-REAL(0.5) * {1} * {1}))"
    ),
    "Gelu/tanh": Row(
        f"{{0}} * {_GELU_GATE} * (REAL(1.0) + (REAL(1.0) - {_GELU_GATE}) * {{1}} * "
        "(REAL(1.5957691216057308) + REAL(0.21406444881780075) * {1} * {1}))"
    ),
    "HardSigmoid": Row("{1} > REAL(0.0) && {1} < REAL(1.0) ? {0} * {2} : REAL(0.0)", ("alpha",)),
    "HardSwish": Row(
        "{1} <= -REAL(3.0) ? REAL(0.0) : {1} < REAL(3.0) ? {0} * ({1} * (REAL(1.0) / REAL(3.0)) + REAL(0.5)) : {0}"
    ),
    "LeakyRelu": Row("{1} > REAL(0.0) ? {0} : {0} * {2}", ("alpha",)),
    "Mish": Row(f"{{0}} * ({_MISH_GATE} + {{1}} * sigmoid({{1}}) * (REAL(1.0) - {_MISH_GATE} * {_MISH_GATE}))"),
    "Relu": Row("{1} <= REAL(0.0) ? REAL(0.0) : {0}"),
    "Selu": Row("{0} * {3} * ({1} > REAL(0.0) ? REAL(1.0) : {2} * exp({1}))", ("alpha", "gamma")),
    "Sigmoid": Row("{0} * {1} * (REAL(1.0) - {1})"),
    "Softplus": Row("{0} * sigmoid({1})"),
    "Softsign": Row("{0} / ((REAL(1.0) + fabs({1})) * (REAL(1.0) + fabs({1})))"),
    "Swish": Row(f"{{0}} * {_SWISH_GATE} * (REAL(1.0) + {{2}} * {{1}} * (REAL(1.0) - {_SWISH_GATE}))", ("alpha",)),
    "Tanh": Row("{0} * (REAL(1.0) - {1} * {1})"),
    "ThresholdedRelu": Row("{1} > {2} ? {0} : REAL(0.0)", ("alpha",)),
}
EXPRESSIONS |= {f"{ACTIVATION_GRADIENT}/{key}": row for key, row in _GRADIENTS.items()}

SELECTING_ATTRIBUTES = {"BitShift": "direction", "Gelu": "approximate", "Mod": "fmod", ACTIVATION_GRADIENT: "of"}
