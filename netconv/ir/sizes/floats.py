"""Float64 arithmetic on sizes that may vary, without guards. Python's own operators would specialize them.

Rounding the float64 result of +, -, *, / or a square root to float32 gives exactly the result of float32 arithmetic.
A result that is not finite raises ArithmeticError or ValueError.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from netconv.base.size_program import Opcode
from netconv.ir.sizes.size import compute
from netconv.ir.types import FLOAT32, FLOAT64, DType

_ROUNDINGS = {FLOAT32: Opcode.ROUND_TO_FLOAT32, np.dtype(np.float16): Opcode.ROUND_TO_FLOAT16}

add: Callable[[float, float], float] = partial(compute, Opcode.FLOAT_ADD)
subtract: Callable[[float, float], float] = partial(compute, Opcode.FLOAT_SUBTRACT)
multiply: Callable[[float, float], float] = partial(compute, Opcode.FLOAT_MULTIPLY)
divide: Callable[[float, float], float] = partial(compute, Opcode.FLOAT_DIVIDE)
remainder: Callable[[float, float], float] = partial(compute, Opcode.FLOAT_REMAINDER)
power: Callable[[float, float], float] = partial(compute, Opcode.POWER)
square_root: Callable[[float], float] = partial(compute, Opcode.SQUARE_ROOT)
floor: Callable[[float], float] = partial(compute, Opcode.FLOOR)
round_to_even: Callable[[float], float] = partial(compute, Opcode.ROUND)
is_equal: Callable[[float, float], int] = partial(compute, Opcode.FLOAT_EQUAL)
is_less: Callable[[float, float], int] = partial(compute, Opcode.FLOAT_LESS)
to_integer: Callable[[float], int] = partial(compute, Opcode.TO_INTEGER)


def to_float(number: float, dtype: DType = FLOAT64) -> float:
    """Rounds an integer or a float to the nearest value of a float type."""
    if not isinstance(number, float):
        number = compute(Opcode.TO_FLOAT, number)
    if dtype != FLOAT64:
        number = compute(_ROUNDINGS[dtype], number)
    return number


def negate(number: float) -> float:
    return multiply(number, -1.0)


def ceil(number: float) -> float:
    return negate(floor(negate(number)))
