"""Records what planning computes from sizes, and every guard, as straight-line Python. A new size only runs that."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netconv.base.errors import NetconvError
from netconv.ir.sizes import polynomial
from netconv.ir.sizes.polynomial import Bounds, Polynomial
from netconv.ir.sizes.size import Result, Size, identity, size_hint

# The numbers that a plan may depend on, such as an input's shape.
Facts = Mapping[Hashable, Sequence[Any]]

_ANY: Bounds = (-math.inf, math.inf)
_STAND_IN = 6


@dataclass(frozen=True)
class Counted:
    """The label of a size that depends on data. One plan serves it at 0 and 1 too, where its guards allow."""

    label: Hashable


class Trace:
    def __init__(self, *, has_stand_ins: bool = False) -> None:
        """With stand-ins, a count of 0 or 1 gets a sample that is no special case. `move_to` must then follow."""
        self._has_stand_ins, self.stood_in = has_stand_ins, False
        self._labels: dict[int, Hashable] = {}
        self._counts = 0  # a bit for each, as in `Size.symbols`
        self.values: list[Any] = []  # of each size, by its number
        self.is_open = True
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}  # so that nothing but numbers and our own names is in the code
        self._bounds: list[Bounds] = []
        self._answers: dict[Hashable, Any] = {}
        self._replay: Callable[[Facts], list[Any] | None] = lambda facts: self.values

    def given(self, key: Hashable, numbers: Sequence[Any], labels: Sequence[Hashable]) -> tuple[Any, ...]:
        """One entry of the facts. A number whose label is None stays as it is, and so do those below 2 unless
        they are `Counted`.

        Equal numbers with one label become one size.
        """
        self._lines.append(f"given = facts[{self._constant(key)}]")
        self._require(f"len(given) == {len(numbers)}", is_new=True)
        sizes = []
        for position, (number, label) in enumerate(zip(numbers, labels, strict=True)):
            code, question = f"given[{position}]", ("given", label, number)
            least = 0 if isinstance(label, Counted) else 2
            if label is None or number < least:
                self._require(f"{code} == {self._constant(number)}", is_new=True)
            elif question in self._answers:
                self._require(f"{code} == {self._code(self._answers[question])}", is_new=True)
            else:
                sample = number + _STAND_IN if self._has_stand_ins and number < 2 else number
                self.stood_in |= sample != number
                size = self._answers[question] = self._define(
                    code, sample, 1 << len(self.values), None, (least, math.inf)
                )
                self._require(f"{self._code(size)} >= {least}")
                self._labels[size.number] = label
                self._counts |= 0 if least else size.symbols
            sizes.append(self._answers.get(question, number))
        return tuple(sizes)

    def label_of(self, size: int) -> Hashable:
        """For a later plan that is given this size."""
        if type(size) is not Size:
            return None
        return self._labels.setdefault(size.number, Counted(object()) if size.symbols & self._counts else object())

    def close(self) -> None:
        results = ", ".join(f"v{number}" for number in range(len(self.values)))
        exec("\n ".join(["def replay(facts):", *self._lines, f"return [{results}]"]), self._constants)
        self._replay, self.is_open = self._constants["replay"], False
        self._lines, self._answers = [], {}

    def move_to(self, facts: Facts) -> bool:
        """Gives every size its value for these facts, if all guards hold."""
        try:
            values = self._replay(facts)
        except (ArithmeticError, ValueError, IndexError):  # planning anew then names the layer
            return False
        self.values = self.values if values is None else values
        return values is not None

    def combine(self, sign: str, function: Callable[[int, int], int], a: int, b: int) -> int:
        question = sign, identity(a), identity(b)
        if question not in self._answers:
            if sign in ("//", "%") and not b:
                raise ZeroDivisionError
            terms = _exactly(sign, _terms(a), _terms(b))
            form = question if terms is None else frozenset(terms.items())
            if terms is not None and terms.keys() <= {()}:
                self._answers[form] = terms.get((), 0)
            elif form not in self._answers:
                code, value = f"{self._code(a)} {sign} {self._code(b)}", function(size_hint(a), size_hint(b))
                bounds = _ANY if terms else self._division_bounds(sign, a, b)
                self._answers[form] = self._define(code, value, _symbols(a, b), terms, bounds)
            self._answers[question] = self._answers[form]
        result: int = self._answers[question]
        return result

    def compare(self, sign: str, function: Callable[[float, float], bool], a: int, b: int) -> bool:
        question, answer = (sign, identity(a), identity(b)), function(size_hint(a), size_hint(b))
        if question not in self._answers:
            self._answers[question] = answer
            low, high = polynomial.bounds(polynomial.add(_terms(a), _terms(b), -1), self._bounds)
            if any(function(difference, 0) != answer for difference in (low, high, min(max(low, 0), high))):
                self._require(f"{'' if answer else 'not '}{self._code(a)} {sign} {self._code(b)}")
        return answer

    def pin(self, size: Size) -> None:
        self._require(f"{self._code(size)} == {self._code(size.value)}")

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        question = function, *map(identity, arguments)
        if question not in self._answers:
            result, symbols = function(*map(size_hint, arguments)), _symbols(*arguments)
            code = f"{self._constant(function)}({', '.join(map(self._code, arguments))})"
            if isinstance(result, tuple):
                self._lines.append(f"results = {code}")
                parts = (self._define(f"results[{p}]", value, symbols) for p, value in enumerate(result))
                self._answers[question] = tuple(parts)
            else:
                self._answers[question] = self._define(code, result, symbols)
        return self._answers[question]

    def _define(
        self, code: str, value: Any, symbols: int, terms: Polynomial | None = None, bounds: Bounds = _ANY
    ) -> Size:
        """Without terms, it is a factor of polynomials itself."""
        number = len(self.values)
        size = Size(self, number, terms or {(number,): 1}, symbols)
        self._answers[frozenset(size.terms.items())] = size
        self.values.append(value)
        self._bounds.append(bounds)
        self._lines.append(f"v{number} = {code}")
        return size

    def _division_bounds(self, sign: str, a: int, b: int) -> Bounds:
        (low, high), (least, most) = (polynomial.bounds(_terms(size), self._bounds) for size in (a, b))
        if least < 1:
            return _ANY
        if sign == "%":
            return 0, most - 1
        if least != most:
            return 0 if low >= 0 else low, 0 if high <= 0 else high
        return low // least if math.isfinite(low) else low, high // least if math.isfinite(high) else high

    def _require(self, condition: str, *, is_new: bool = False) -> None:
        if is_new or condition not in self._answers:
            self._answers[condition] = True
            self._lines.append(f"if not ({condition}): return None")

    def _code(self, value: Any) -> str:
        if type(value) is Size:
            return f"v{value.number}"
        return f"({value})" if type(value) is int else self._constant(value)

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name


def traced(plan: Callable[[Trace], Result], facts: Facts) -> Result:
    """`plan` closes its trace. It is first given stand-ins, so that its result may serve any count."""
    trace = Trace(has_stand_ins=True)
    try:
        result = plan(trace)
        if not trace.stood_in or trace.move_to(facts):
            return result
    except NetconvError:
        if not trace.stood_in:
            raise
    return plan(Trace())


def _terms(size: int) -> Polynomial:
    return size.terms if type(size) is Size else polynomial.constant(size)


def _symbols(*sizes: Any) -> int:
    symbols = 0
    for size in sizes:
        symbols |= size.symbols if type(size) is Size else 0
    return symbols


def _exactly(sign: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    if sign in "+-":
        return polynomial.add(a, b, 1 if sign == "+" else -1)
    if sign == "*":
        return polynomial.multiply(a, b)
    quotient = polynomial.quotient(a, b)
    return quotient if sign == "//" or quotient is None else {}
