"""The arithmetic of a plan's sizes, as data: a straight line of instructions, with guards among them.

Each instruction other than a guard writes the next register, so the first writes register 0. An operand n is the
register n, or if n is negative the constant ~n (so -1 is the first). A register holds an integer or a float64, as its
opcode says. An interpreter with 64-bit integers should treat an overflow as a failed guard.
"""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

# The sequences of numbers that a program reads, such as the shape of each input.
NumbersByKey = Mapping[str, Sequence[Any]]


class SizeOp(IntEnum):
    """Files store these numbers, so they must not change."""

    # In these three, a is the index of a key, and b is a plain number.
    GUARD_LENGTH = 0  # the input has b numbers. This comes before any other use of that input.
    GUARD_INPUT = 1  # the input's number at position b equals c, which may be a float
    READ = 2  # the input's integer at position b

    # Guards on the integers a and b
    GUARD_EQUAL = 3
    GUARD_NOT_EQUAL = 4
    GUARD_LESS = 5
    GUARD_LESS_EQUAL = 6

    # From integers to an integer. Division rounds down, as in Python. A comparison gives 0 or 1.
    ADD = 7
    SUBTRACT = 8
    MULTIPLY = 9
    FLOOR_DIVIDE = 10
    MODULO = 11
    MINIMUM = 12
    MAXIMUM = 13
    EQUAL = 14
    LESS = 15
    BIT_LENGTH = 16  # of the magnitude of a
    POWER_OF_TWO = 17  # 1 << a, for a from 0 to 62
    SELECT = 18  # b if a is not 0, and otherwise c. Those two may be floats.

    # From floats to an integer
    FLOAT_EQUAL = 19
    FLOAT_LESS = 20
    TO_INTEGER = 21  # rounds towards zero

    # To a float. A result that is not finite counts as a failed guard.
    TO_FLOAT = 22  # from an integer
    FLOAT_ADD = 23
    FLOAT_SUBTRACT = 24
    FLOAT_MULTIPLY = 25
    FLOAT_DIVIDE = 26
    FLOAT_REMAINDER = 27  # C's fmod
    POWER = 28
    SQUARE_ROOT = 29
    FLOOR = 30
    ROUND = 31  # this and the next two round ties to even
    ROUND_TO_FLOAT32 = 32
    ROUND_TO_FLOAT16 = 33


class Instruction(NamedTuple):
    opcode: SizeOp
    a: int = 0
    b: int = 0
    c: int = 0


_GUARDS = {
    SizeOp.GUARD_EQUAL: "{a} == {b}",
    SizeOp.GUARD_NOT_EQUAL: "{a} != {b}",
    SizeOp.GUARD_LESS: "{a} < {b}",
    SizeOp.GUARD_LESS_EQUAL: "{a} <= {b}",
}
_RESULTS = {
    SizeOp.ADD: "{a} + {b}",
    SizeOp.SUBTRACT: "{a} - {b}",
    SizeOp.MULTIPLY: "{a} * {b}",
    SizeOp.FLOOR_DIVIDE: "{a} // {b}",
    SizeOp.MODULO: "{a} % {b}",
    SizeOp.MINIMUM: "{a} if {a} < {b} else {b}",
    SizeOp.MAXIMUM: "{b} if {a} < {b} else {a}",
    SizeOp.EQUAL: "1 if {a} == {b} else 0",
    SizeOp.LESS: "1 if {a} < {b} else 0",
    SizeOp.BIT_LENGTH: "{a}.bit_length()",
    SizeOp.POWER_OF_TWO: "1 << ({a} if {a} < 63 else -1)",  # a negative count raises ValueError
    SizeOp.SELECT: "{b} if {a} else {c}",
    SizeOp.FLOAT_EQUAL: "1 if {a} == {b} else 0",
    SizeOp.FLOAT_LESS: "1 if {a} < {b} else 0",
    SizeOp.TO_INTEGER: "int({a})",
    SizeOp.TO_FLOAT: "float({a})",
    SizeOp.FLOAT_ADD: "finite({a} + {b})",
    SizeOp.FLOAT_SUBTRACT: "finite({a} - {b})",
    SizeOp.FLOAT_MULTIPLY: "finite({a} * {b})",
    SizeOp.FLOAT_DIVIDE: "finite({a} / {b})",
    SizeOp.FLOAT_REMAINDER: "finite(math.fmod({a}, {b}))",
    SizeOp.POWER: "finite(math.pow({a}, {b}))",
    SizeOp.SQUARE_ROOT: "finite(math.sqrt({a}))",
    SizeOp.FLOOR: "math.copysign(math.floor({a}), {a})",
    SizeOp.ROUND: "math.copysign(round({a}), {a})",
    SizeOp.ROUND_TO_FLOAT32: "finite(float32.unpack(float32.pack({a}))[0])",
    SizeOp.ROUND_TO_FLOAT16: "finite(float16.unpack(float16.pack({a}))[0])",
}


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise FloatingPointError(f"{number} is not finite")
    return number


_NAMES = {"math": math, "finite": _finite, "float32": struct.Struct("<f"), "float16": struct.Struct("<e")}


@cache
def function_of(opcode: SizeOp) -> Callable[..., Any]:
    """Computes one instruction's result from its operands. It raises ArithmeticError or ValueError if there is none."""
    code = _RESULTS[opcode].format(a="a", b="b", c="c")
    function: Callable[..., Any] = eval(f"lambda a, b=0, c=0: {code}", dict(_NAMES))
    return function


@dataclass(frozen=True)
class SizeProgram:
    instructions: tuple[Instruction, ...] = ()
    constants: tuple[int | float, ...] = ()
    keys: tuple[str, ...] = ()  # of the inputs

    def run(self, inputs: NumbersByKey) -> list[Any] | None:
        """Gives all registers, or None if a guard fails. An input is read only once the guards before it have held."""
        function = self._function
        try:
            return function(inputs)
        except (ArithmeticError, ValueError, IndexError):
            return None

    @cached_property
    def _function(self) -> Callable[[NumbersByKey], list[Any] | None]:
        """The program as straight-line Python, which is many times faster than interpreting it."""
        names: dict[str, Any] = _NAMES | {"keys": self.keys, "constants": self.constants}
        exec(_source(self), names)
        function: Callable[[NumbersByKey], list[Any] | None] = names["run"]
        return function


def _source(program: SizeProgram) -> str:
    """A program may come from a file, so only its integers get into the code. Raises ValueError if it is malformed."""
    registers: list[str] = []
    lengths: dict[int, int] = {}  # by the index of the key
    lines = ["def run(inputs):"]

    def operand(number: int) -> str:
        if not -len(program.constants) <= number < len(registers):
            raise ValueError(f"A size program uses the operand {number}, which it has not defined.")
        if number >= 0:
            return registers[number]
        constant = program.constants[~number]
        return f"({constant:d})" if type(constant) is int else f"constants[{~number:d}]"

    def element(key: int, position: int) -> str:
        if not 0 <= position < lengths.get(key, 0):
            raise ValueError("A size program reads beyond the end of an input.")
        return f"input{key:d}[{position:d}]"

    def filled(template: str, **operands: int) -> str:
        return template.format_map({name: operand(n) for name, n in operands.items() if f"{{{name}}}" in template})

    def define(code: str) -> None:
        registers.append(f"r{len(registers)}")
        lines.append(f"{registers[-1]} = {code}")

    for opcode, a, b, c in program.instructions:
        if opcode in _RESULTS:
            define(filled(_RESULTS[opcode], a=a, b=b, c=c))
        elif opcode in _GUARDS:
            lines.append(f"if not {filled(_GUARDS[opcode], a=a, b=b)}: return None")
        elif opcode == SizeOp.READ:
            define(element(a, b))
        elif opcode == SizeOp.GUARD_INPUT:
            lines.append(f"if {element(a, b)} != {operand(c)}: return None")
        elif opcode == SizeOp.GUARD_LENGTH and 0 <= a < len(program.keys):
            lengths[a] = b
            lines.append(f"if len(input{a:d} := inputs[keys[{a:d}]]) != {b:d}: return None")
        else:
            raise ValueError("A size program has an instruction that is not valid.")
    return "\n ".join([*lines, f"return [{', '.join(registers)}]"])
