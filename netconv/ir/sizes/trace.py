"""Records what the compiler computes from sizes, and every guard, as a `SizeProgram`, which a new size only runs."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from netconv.base.errors import NetconvError
from netconv.base.size_program import Instruction, NumbersByKey, SizeOp, SizeProgram, function_of
from netconv.ir.sizes import polynomial
from netconv.ir.sizes.polynomial import Bounds, Polynomial
from netconv.ir.sizes.size import Result, Size, identity, size_hint

Comparison = Callable[[float, float], bool]

_ANY: Bounds = (-math.inf, math.inf)
_NEGATIVE: Bounds = (-math.inf, -1)
_STAND_IN = 6
_FEW_COUNTS = 2

# For each comparison and its answer: the guard, and whether that takes the operands in the other order.
_GUARDS: dict[tuple[Comparison, bool], tuple[SizeOp, bool]] = {
    (operator.eq, True): (SizeOp.GUARD_EQUAL, False),
    (operator.eq, False): (SizeOp.GUARD_NOT_EQUAL, False),
    (operator.ne, True): (SizeOp.GUARD_NOT_EQUAL, False),
    (operator.ne, False): (SizeOp.GUARD_EQUAL, False),
    (operator.lt, True): (SizeOp.GUARD_LESS, False),
    (operator.lt, False): (SizeOp.GUARD_LESS_EQUAL, True),
    (operator.le, True): (SizeOp.GUARD_LESS_EQUAL, False),
    (operator.le, False): (SizeOp.GUARD_LESS, True),
    (operator.gt, True): (SizeOp.GUARD_LESS, True),
    (operator.gt, False): (SizeOp.GUARD_LESS_EQUAL, False),
    (operator.ge, True): (SizeOp.GUARD_LESS_EQUAL, True),
    (operator.ge, False): (SizeOp.GUARD_LESS, False),
}


@dataclass(frozen=True)
class DataDependent:
    """The label of a size that depends on data. One specialization serves it at 0 and 1 too, where its guards allow."""

    label: Hashable


class Trace:
    def __init__(self, *, has_stand_ins: bool = False) -> None:
        """With stand-ins, a count of 0 or 1 gets a size hint that is no special case. `move_to` must then follow."""
        self._has_stand_ins = has_stand_ins
        self.stood_in = False
        self.is_open = True
        self.is_ahead_of_time = False  # then few specializations must serve all sizes, which matters more than speed
        self.program = SizeProgram()  # empty until `close`
        self.values: list[Any] = []  # of each register
        self._bounds: list[Bounds] = []  # of each register
        self._labels: dict[int, Hashable] = {}
        self._counts = 0  # a bit for each size that depends on data, as in `Size.symbols`
        self._instructions: list[Instruction] = []
        self._constants: list[Any] = []
        self._keys: list[str] = []
        self._guards: set[Instruction] = set()
        self._text_guards: set[Instruction] = set()  # those that only the printing of a size has needed
        self._constant_operands: dict[Hashable, int] = {}
        self._answers: dict[Hashable, Any] = {}  # so that nothing is recorded twice

    def given(self, key: str, numbers: Sequence[Any], labels: Sequence[Hashable]) -> tuple[Any, ...]:
        """Turns one of the guard inputs into sizes. Equal numbers with one label become one size.

        A number whose label is None is specialized, and so are those below 2 unless they are `DataDependent`.
        """
        source = len(self._keys)
        self._keys.append(key)
        self._guard(SizeOp.GUARD_LENGTH, source, len(numbers))
        sizes = []
        for position, (number, label) in enumerate(zip(numbers, labels, strict=True)):
            question, least = ("given", label, number), 0 if isinstance(label, DataDependent) else 2
            read = Instruction(SizeOp.READ, source, position)
            if label is not None and not least and number < 0 and self.is_ahead_of_time:  # as an index from the end
                size = self._define(read, number, 1 << len(self.values), _NEGATIVE)
                self._guard(SizeOp.GUARD_LESS, size.number, self._operand(0))
                self._counts |= size.symbols
            elif label is None or number < least or question in self._answers:
                size = self._answers.get(question, number)
                self._guard(SizeOp.GUARD_INPUT, source, position, self._operand(size))
            else:
                hint = number + _STAND_IN if self._has_stand_ins and number < 2 else number
                self.stood_in |= hint != number
                size = self._answers[question] = self._define(read, hint, 1 << len(self.values), (least, math.inf))
                self._guard(SizeOp.GUARD_LESS_EQUAL, self._operand(least), size.number)
                self._labels[size.number] = label
                self._counts |= 0 if least else size.symbols
            sizes.append(size)
        return tuple(sizes)

    def label_of(self, size: int) -> Hashable:
        """The label under which a later segment should be given this size."""
        if type(size) is not Size:
            return None
        return self._labels.setdefault(size.number, DataDependent(object()) if self.depends_on_data(size) else object())

    def close(self) -> None:
        self.program = SizeProgram(tuple(self._instructions), tuple(self._constants), tuple(self._keys))
        self.is_open = False
        for scratch in (self._instructions, self._guards, self._constant_operands, self._answers):
            scratch.clear()

    def until_error(self) -> SizeProgram:
        """The program of a trace that an error has ended, without the guards for the sizes in the error's message."""
        instructions = tuple(each for each in self._instructions if each not in self._text_guards)
        return SizeProgram(instructions, tuple(self._constants), tuple(self._keys))

    def depends_on_data(self, size: Size) -> bool:
        return bool(size.symbols & self._counts)

    def has_many_counts(self, size: Size) -> bool:
        """Whether the size depends on one of many counts, whose choices of kernels no plan could hold in all mixes."""
        return self.is_ahead_of_time and self.depends_on_data(size) and self._counts.bit_count() > _FEW_COUNTS

    def move_to(self, inputs: NumbersByKey) -> bool:
        """Gives every size its value for these inputs, if all guards hold."""
        values = self.program.run(inputs)
        if values is not None:
            self.values = values
        return values is not None

    def combine(self, opcode: SizeOp, a: int, b: int) -> int:
        """Integer arithmetic. Results with equal polynomials share a register."""
        question = opcode, identity(a), identity(b)
        if question not in self._answers:
            if opcode in (SizeOp.FLOOR_DIVIDE, SizeOp.MODULO) and not b:
                raise ZeroDivisionError
            terms = _exactly(opcode, _terms(a), _terms(b))
            form = question if terms is None else frozenset(terms.items())
            if terms is not None and terms.keys() <= {()}:
                self._answers[form] = terms.get((), 0)
            elif form not in self._answers:
                bounds = _ANY if terms else _division_bounds(opcode, self._bounds_of(a), self._bounds_of(b))
                self._answers[form] = self._record(opcode, (a, b), bounds, terms)
            self._answers[question] = self._answers[form]
        result: int = self._answers[question]
        return result

    def compute(self, opcode: SizeOp, *operands: Any) -> Any:
        """Any instruction that polynomials do not describe. It records no guard."""
        question = opcode, *map(self._operand, operands)
        if question not in self._answers:
            result = self._simplified(opcode, *operands)
            if result is None:
                result = self._record(opcode, operands, self._result_bounds(opcode, operands))
            self._answers[question] = result
        return self._answers[question]

    def compare(self, comparison: Comparison, a: int, b: int) -> bool:
        """Gives the answer for the size hints, and records a guard unless the bounds imply it."""
        question, answer = (comparison, identity(a), identity(b)), comparison(size_hint(a), size_hint(b))
        if question not in self._answers:
            self._answers[question] = answer
            if not self._always_gives(answer, comparison, a, b):
                opcode, is_swapped = _GUARDS[comparison, answer]
                self._guard(opcode, *map(self._operand, (b, a) if is_swapped else (a, b)))
        return answer

    def specialize(self, size: Size, *, is_for_text: bool = False) -> None:
        """Records a guard that the size keeps its value."""
        if type(size.value) is float:
            self.specialize(self.compute(SizeOp.FLOAT_EQUAL, size, size.value), is_for_text=is_for_text)
        else:
            self._guard(SizeOp.GUARD_EQUAL, size.number, self._operand(size.value), is_for_text=is_for_text)

    def _always_gives(self, answer: bool, comparison: Comparison, a: int, b: int) -> bool:
        low, high = polynomial.bounds(polynomial.add(_terms(a), _terms(b), -1), self._bounds)
        return all(comparison(difference, 0) == answer for difference in (low, high, min(max(low, 0), high)))

    def _simplified(self, opcode: SizeOp, a: Any, b: Any = None, c: Any = None) -> Any:
        """The result, if it is the same operand or constant at every size. Otherwise None."""
        if opcode in (SizeOp.MINIMUM, SizeOp.MAXIMUM):
            for smaller, larger in ((a, b), (b, a)):
                if size_hint(smaller) <= size_hint(larger) and self._always_gives(True, operator.le, smaller, larger):
                    return smaller if opcode == SizeOp.MINIMUM else larger
        elif opcode in (SizeOp.EQUAL, SizeOp.LESS):
            comparison = operator.eq if opcode == SizeOp.EQUAL else operator.lt
            answer = comparison(size_hint(a), size_hint(b))
            if self._always_gives(answer, comparison, a, b):
                return int(answer)
        elif opcode == SizeOp.SELECT and self._operand(b) == self._operand(c):
            return b
        return None

    def _result_bounds(self, opcode: SizeOp, operands: Sequence[Any]) -> Bounds:
        if opcode in (SizeOp.MINIMUM, SizeOp.MAXIMUM):
            low, high = map(min if opcode == SizeOp.MINIMUM else max, *map(self._bounds_of, operands))
            return low, high
        if opcode == SizeOp.SELECT:
            lows, highs = zip(*map(self._bounds_of, operands[1:]), strict=True)
            return min(lows), max(highs)
        if opcode in (SizeOp.EQUAL, SizeOp.LESS, SizeOp.FLOAT_EQUAL, SizeOp.FLOAT_LESS):
            return 0, 1
        return {SizeOp.BIT_LENGTH: (0, math.inf), SizeOp.POWER_OF_TWO: (1, math.inf)}.get(opcode, _ANY)

    def _bounds_of(self, size: int) -> Bounds:
        return polynomial.bounds(_terms(size), self._bounds)

    def _record(self, opcode: SizeOp, operands: Sequence[Any], bounds: Bounds, terms: Polynomial | None = None) -> Size:
        value = function_of(opcode)(*map(size_hint, operands))
        instruction = Instruction(opcode, *map(self._operand, operands))
        return self._define(instruction, value, _symbols(operands), bounds, terms)

    def _define(
        self, instruction: Instruction, value: Any, symbols: int, bounds: Bounds, terms: Polynomial | None = None
    ) -> Size:
        """Adds a register. Without terms, it is itself a factor of later polynomials."""
        number = len(self.values)
        size = Size(self, number, terms or {(number,): 1}, symbols)
        self._answers[frozenset(size.terms.items())] = size
        self.values.append(value)
        self._bounds.append(bounds)
        self._instructions.append(instruction)
        return size

    def _guard(self, opcode: SizeOp, *operands: int, is_for_text: bool = False) -> None:
        if (guard := Instruction(opcode, *operands)) not in self._guards:
            self._guards.add(guard)
            self._instructions.append(guard)
            if is_for_text:
                self._text_guards.add(guard)
        elif not is_for_text:
            self._text_guards.discard(guard)

    def _operand(self, value: Any) -> int:
        if type(value) is Size:
            return value.number
        value = int(value) if type(value) is bool else value
        key = value if type(value) is int else repr(value)  # 0, 0.0 and -0.0 are equal, but different constants
        if key not in self._constant_operands:
            self._constant_operands[key] = ~len(self._constants)
            self._constants.append(value)
        return self._constant_operands[key]


def traced(function: Callable[[Trace], Result], inputs: NumbersByKey) -> Result:
    """Calls the function, which must close its trace.

    Code treats sizes of 0 and 1 specially, so a result for a count that happens to be 0 would serve no other. So the
    function first gets a larger stand-in for such a count, and is called again only if its guards exclude the real one.
    """
    trace = Trace(has_stand_ins=True)
    try:
        result = function(trace)
        if not trace.stood_in or trace.move_to(inputs):
            return result
    except NetconvError:
        if not trace.stood_in:
            raise
    return function(Trace())


def _terms(size: int) -> Polynomial:
    return size.terms if type(size) is Size else polynomial.constant(size)


def _symbols(sizes: Sequence[Any]) -> int:
    symbols = 0
    for size in sizes:
        symbols |= size.symbols if type(size) is Size else 0
    return symbols


def _exactly(opcode: SizeOp, a: Polynomial, b: Polynomial) -> Polynomial | None:
    if opcode in (SizeOp.ADD, SizeOp.SUBTRACT):
        return polynomial.add(a, b, 1 if opcode == SizeOp.ADD else -1)
    if opcode == SizeOp.MULTIPLY:
        return polynomial.multiply(a, b)
    quotient = polynomial.quotient(a, b)
    return quotient if opcode == SizeOp.FLOOR_DIVIDE or quotient is None else {}


def _division_bounds(opcode: SizeOp, dividend: Bounds, divisor: Bounds) -> Bounds:
    (low, high), (least, most) = dividend, divisor
    if least < 1:
        return _ANY
    if opcode == SizeOp.MODULO:
        return 0, most - 1
    if least != most:
        return 0 if low >= 0 else low, 0 if high <= 0 else high
    return low // least if math.isfinite(low) else low, high // least if math.isfinite(high) else high
