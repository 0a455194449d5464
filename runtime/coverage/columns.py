"""Runs a size program for many cases at once.

A *column* is one number's value in every case: an array that broadcasts to the cases' shape, or a plain number if all
cases agree. So an instruction that depends on one dimension of a grid costs only that dimension's length.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np

from netconv.base.arrays import Array
from netconv.base.size_program import Instruction, SizeOp, SizeProgram, function_of

Column = Any


class ColumnsByKey(Protocol):
    """The guard inputs of all cases."""

    def length(self, key: str) -> Column: ...

    def number(self, key: str, position: int) -> Column: ...


_GUARDS = {
    SizeOp.GUARD_EQUAL: operator.eq,
    SizeOp.GUARD_NOT_EQUAL: operator.ne,
    SizeOp.GUARD_LESS: operator.lt,
    SizeOp.GUARD_LESS_EQUAL: operator.le,
}
_UNARY: dict[SizeOp, Callable[..., Array]] = {
    SizeOp.BIT_LENGTH: lambda a: np.frexp(a)[1].astype(np.int64),
    SizeOp.POWER_OF_TWO: lambda a: 1 << a,
    SizeOp.TO_INTEGER: lambda a: a.astype(np.int64),
    SizeOp.TO_FLOAT: lambda a: a.astype(np.float64),
    SizeOp.SQUARE_ROOT: np.sqrt,
    SizeOp.FLOOR: np.floor,
    SizeOp.ROUND: np.rint,
    SizeOp.ROUND_TO_FLOAT32: lambda a: a.astype(np.float32).astype(np.float64),
    SizeOp.ROUND_TO_FLOAT16: lambda a: a.astype(np.float16).astype(np.float64),
}
_BINARY: dict[SizeOp, Callable[..., Array]] = {
    **dict.fromkeys((SizeOp.ADD, SizeOp.FLOAT_ADD), np.add),
    **dict.fromkeys((SizeOp.SUBTRACT, SizeOp.FLOAT_SUBTRACT), np.subtract),
    **dict.fromkeys((SizeOp.MULTIPLY, SizeOp.FLOAT_MULTIPLY), np.multiply),
    **dict.fromkeys((SizeOp.EQUAL, SizeOp.FLOAT_EQUAL), lambda a, b: (a == b).astype(np.int64)),
    **dict.fromkeys((SizeOp.LESS, SizeOp.FLOAT_LESS), lambda a, b: (a < b).astype(np.int64)),
    SizeOp.FLOOR_DIVIDE: np.floor_divide,
    SizeOp.MODULO: np.mod,
    SizeOp.MINIMUM: np.minimum,
    SizeOp.MAXIMUM: np.maximum,
    SizeOp.FLOAT_DIVIDE: np.divide,
    SizeOp.FLOAT_REMAINDER: np.fmod,
    SizeOp.POWER: np.float_power,
}
_RESULTS: dict[SizeOp, Callable[..., Array]] = {**_UNARY, **_BINARY, SizeOp.SELECT: np.where}


def _operands(instruction: Instruction) -> tuple[int, ...]:
    opcode, a, b, c = instruction
    if opcode in (SizeOp.GUARD_LENGTH, SizeOp.READ):
        return ()
    if opcode == SizeOp.GUARD_INPUT:
        return (c,)
    return (a,) if opcode in _UNARY else (a, b, c) if opcode == SizeOp.SELECT else (a, b)


class ColumnProgram:
    """The guards of a size program, with the instructions that they and the `wanted` registers need."""

    def __init__(self, program: SizeProgram, wanted: Collection[int] = ()) -> None:
        self._program = program
        numbered: list[tuple[Instruction, int | None]] = []
        count = 0
        for instruction in program.instructions:
            is_guard = instruction.opcode not in _RESULTS and instruction.opcode != SizeOp.READ
            numbered.append((instruction, None if is_guard else count))
            count += not is_guard
        needed = set(wanted)
        # Each with its register, its operands, and the registers that nothing after it reads.
        self._steps: list[tuple[Instruction, int | None, tuple[int, ...], set[int]]] = []
        for instruction, register in reversed(numbered):
            if register is None or register in needed:
                operands = _operands(instruction)
                last_uses = {operand for operand in operands if operand >= 0} - needed
                needed |= last_uses
                self._steps.append((instruction, register, operands, last_uses))
        self._steps.reverse()

    def run(self, inputs: ColumnsByKey, cases: Array) -> tuple[Array, dict[int, Column]]:
        """Returns those of the cases in which all guards hold, and the wanted registers if there is any such case."""
        keys = self._program.keys
        values: dict[int, Column] = {~number: constant for number, constant in enumerate(self._program.constants)}
        with np.errstate(all="ignore"):
            for (opcode, a, b, _), register, operands, last_uses in self._steps:
                given = [values[operand] for operand in operands]
                holds: Column = True
                if opcode == SizeOp.GUARD_LENGTH:
                    holds = inputs.length(keys[a]) == b
                elif opcode == SizeOp.GUARD_INPUT:
                    number = inputs.number(keys[a], b)
                    holds = number is given[0] or number == given[0]
                elif register is None:
                    holds = _GUARDS[opcode](*given)
                elif opcode == SizeOp.READ:
                    values[register] = inputs.number(keys[a], b)
                else:
                    values[register], holds = _result(opcode, given)
                if holds is not True and not np.all(holds) and not (cases := cases & holds).any():
                    break
                for operand in last_uses:
                    del values[operand]
        return cases, values


def _result(opcode: SizeOp, operands: list[Column]) -> tuple[Column, Column]:
    """Returns the result, and whether there is one."""
    try:
        if not any(isinstance(operand, np.ndarray) for operand in operands):
            return function_of(opcode)(*operands), True
        result = _RESULTS[opcode](*operands)
    except (ArithmeticError, ValueError):
        return 0, False
    return result, np.isfinite(result) if result.dtype.kind == "f" else True
