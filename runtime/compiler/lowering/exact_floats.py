"""Float32 arithmetic in an expression that gives the same bits as NumPy, on any device.

OpenCL lets a compiler fuse a product into a sum, and lets a quotient be a few steps off. This prevents both.
Operands must be finite and not subnormal.
"""

from dataclasses import dataclass
from typing import Any

from netconv.ir.types import INT32, INT64
from netconv.kernels.core.formula import Expression, Term, number, term


@dataclass(frozen=True, eq=False)
class ExactFloat:
    """An expression with Python's operators. The other operand may be a number."""

    value: Expression
    __array_ufunc__ = None  # so that NumPy's scalars defer to the reflected operators

    @classmethod
    def of(cls, value: Any) -> "ExactFloat":
        return value if isinstance(value, ExactFloat) else cls(number(float(value)))

    def __add__(self, other: Any) -> "ExactFloat":
        return ExactFloat(term("{0} + {1}", self.value, self.of(other).value))

    def __sub__(self, other: Any) -> "ExactFloat":
        return ExactFloat(term("{0} - {1}", self.value, self.of(other).value))

    def __mul__(self, other: Any) -> "ExactFloat":
        return ExactFloat(term("fma({0}, {1}, 0.0f)", self.value, self.of(other).value))

    def __truediv__(self, other: Any) -> "ExactFloat":
        return ExactFloat(_quotient(self.value, self.of(other).value))

    def __rsub__(self, other: Any) -> "ExactFloat":
        return self.of(other) - self

    __radd__ = __add__
    __rmul__ = __mul__

    def sum_and_error(self, other: Any) -> tuple["ExactFloat", "ExactFloat"]:
        """The rounded sum, and exactly what rounding has lost (Knuth's two-sum)."""
        total = self + other
        part = total - self
        return total, (self - (total - part)) + (other - part)

    def quotient_and_error(self, divisor: "ExactFloat") -> tuple["ExactFloat", "ExactFloat"]:
        """The rounded quotient, and what rounding has lost, to float32's precision."""
        quotient = self / divisor
        remainder = ExactFloat(term("fma(-{0}, {1}, {2})", quotient.value, divisor.value, self.value))
        return quotient, remainder / divisor


def _quotient(a: Expression, b: Expression) -> Term:
    """Divides the significands as integers. The lowest bit records a remainder, so the conversion rounds correctly."""
    dividend, divisor = (term("(as_int({0}) & 0x7FFFFF) | 0x800000", x, dtype=INT64) for x in (a, b))
    significand = term("({0} << 32) / {1} | (({0} << 32) % {1} != 0)", dividend, divisor, dtype=INT64)
    exponent = term("(as_int({0}) >> 23 & 0xFF) - (as_int({1}) >> 23 & 0xFF) - 32", a, b, dtype=INT32)
    return term("sign({0}) * sign({1}) * ldexp(convert_float_rte({2}), {3})", a, b, significand, exponent)
