"""Float64 arithmetic on sizes that may vary, without guards. Python's own operators would specialize them.

Rounding the float64 result of +, -, *, / or a square root to float32 gives exactly the result of float32 arithmetic.
A result that is not finite raises ArithmeticError or ValueError.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from netconv.base.size_program import SizeOp
from netconv.ir.sizes.size import compute
from netconv.ir.types import FLOAT32, FLOAT64, DType

_ROUNDINGS = {FLOAT32: SizeOp.ROUND_TO_FLOAT32, np.dtype(np.float16): SizeOp.ROUND_TO_FLOAT16}

add: Callable[[float, float], float] = partial(compute, SizeOp.FLOAT_ADD)
subtract: Callable[[float, float], float] = partial(compute, SizeOp.FLOAT_SUBTRACT)
multiply: Callable[[float, float], float] = partial(compute, SizeOp.FLOAT_MULTIPLY)
divide: Callable[[float, float], float] = partial(compute, SizeOp.FLOAT_DIVIDE)
remainder: Callable[[float, float], float] = partial(compute, SizeOp.FLOAT_REMAINDER)
power: Callable[[float, float], float] = partial(compute, SizeOp.POWER)
square_root: Callable[[float], float] = partial(compute, SizeOp.SQUARE_ROOT)
floor: Callable[[float], float] = partial(compute, SizeOp.FLOOR)
round_to_even: Callable[[float], float] = partial(compute, SizeOp.ROUND)
is_equal: Callable[[float, float], int] = partial(compute, SizeOp.FLOAT_EQUAL)
is_less: Callable[[float, float], int] = partial(compute, SizeOp.FLOAT_LESS)
to_integer: Callable[[float], int] = partial(compute, SizeOp.TO_INTEGER)


def to_float(number: float, dtype: DType = FLOAT64) -> float:
    """Rounds an integer or a float to the nearest value of a float type."""
    if not isinstance(number, float):
        number = compute(SizeOp.TO_FLOAT, number)
    if dtype != FLOAT64:
        number = compute(_ROUNDINGS[dtype], number)
    return number


def negate(number: float) -> float:
    return multiply(number, -1.0)


def ceil(number: float) -> float:
    return negate(floor(negate(number)))
