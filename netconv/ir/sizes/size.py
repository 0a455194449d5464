"""A size that varies between calls, and the few ways in which the compiler treats one specially.

The compiler computes with a `Size` as with an int. Arithmetic gives another `Size`. A comparison gives the answer
for the size hint, and records a guard: the specialization then serves only the sizes that give the same answer. Any
other use, such as `range(size)`, *specializes* it, with a guard that it keeps its value. So code that knows nothing of
this is still right. To choose without a guard, use `minimum`, `maximum`, `is_less`, `is_equal` and `select`.
"""

import operator
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from netconv.base.size_program import SizeOp, function_of
from netconv.ir.sizes.polynomial import Polynomial

if TYPE_CHECKING:
    from netconv.ir.sizes.trace import Trace

    _Base = int
else:
    _Base = object  # C code would read an int's value without asking, and so without a guard

Result = TypeVar("Result")

_LARGE = 1024
_uses_hints = ContextVar("uses_hints", default=False)


class Size(_Base):
    """The register `number` of a trace. Once the trace is closed, a size is simply its current value."""

    def __init__(self, trace: "Trace", number: int, terms: Polynomial, symbols: int) -> None:
        self.trace, self.number, self.terms = trace, number, terms
        self.symbols = symbols  # a bit for each of the given sizes that it depends on

    @property
    def value(self) -> Any:
        """The current value, read without a guard. Shape arithmetic may make it a float."""
        return self.trace.values[self.number]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(size, int)` true, as it is for any proxy."""
        return type(self.value)

    @property
    def is_recording(self) -> bool:
        return self.trace.is_open and not _uses_hints.get()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(specialized, inputs), **options)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return -self if self < 0 else self


def _traced(name: str, opcode: SizeOp | None, *, is_reflected: bool = False) -> Callable[[Size, Any], Any]:
    """The method for one of Python's binary operators. Without an opcode, it is a comparison."""
    function = getattr(operator, name)

    def method(size: Size, other: Any) -> Any:
        other = _plain(other)
        a, b = (other, size) if is_reflected else (size, other)
        if not size.is_recording or isinstance(other, str | None):
            return function(size_hint(a), size_hint(b))
        if type(size_hint(a)) is type(size_hint(b)) is int:
            return size.trace.compare(function, a, b) if opcode is None else size.trace.combine(opcode, a, b)
        return function(specialized(a), specialized(b))

    return method


def _specializing(name: str) -> Callable[..., Any]:
    def method(size: Size, *others: Any) -> Any:
        value = specialized(size, is_for_text=name in ("__repr__", "__format__"))
        others = tuple(map(specialized, others))
        return getattr(float(value) if name.endswith("truediv__") else value, name)(*others)

    return method


def _plain(number: Any) -> Any:
    """Turns truth values and NumPy's integers into ints."""
    kind = type(number)
    return int(number) if kind is bool or issubclass(kind, np.integer) else number


_ARITHMETIC = {
    "add": SizeOp.ADD,
    "sub": SizeOp.SUBTRACT,
    "mul": SizeOp.MULTIPLY,
    "floordiv": SizeOp.FLOOR_DIVIDE,
    "mod": SizeOp.MODULO,
}
for _name, _opcode in _ARITHMETIC.items():
    setattr(Size, f"__{_name}__", _traced(_name, _opcode))
    setattr(Size, f"__r{_name}__", _traced(_name, _opcode, is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _traced(_name, None))
for _name in ("index", "int", "float", "hash", "repr", "format", "truediv", "rtruediv", "pow", "divmod", "rdivmod"):
    setattr(Size, f"__{_name}__", _specializing(f"__{_name}__"))


def varies(size: object) -> bool:
    return type(size) is Size


def size_hint(size: Result) -> Result:
    """The size's current value, with no guard. Only for a choice that is right at any size, whichever way it goes."""
    return cast(Result, cast(Size, size).value) if type(size) is Size else size


def nominal(size: int) -> int:
    """Takes a size that varies as large, for a choice that should not depend on which size came first."""
    return _LARGE if varies(size) else size


def for_speed(size: int) -> int:
    """The size, for a comparison that only decides what is faster. Its guard is left out where it costs too much."""
    varying = cast(Size, size)
    return size_hint(size) if type(size) is Size and varying.trace.has_many_counts(varying) else size


def clamped(size: int, low: int, high: int | None = None) -> int:
    """Clamps with guards, which keep the result simple. But a plan must serve all that data may give, and gets none."""
    if type(size) is Size and size.trace.is_ahead_of_time and size.trace.depends_on_data(size):
        return maximum(size, low) if high is None else minimum(maximum(size, low), high)
    return max(size, low) if high is None else min(max(size, low), high)


def specialized(size: Result, *, is_for_text: bool = False) -> Result:
    if type(size) is Size and (varying := cast(Size, size)).is_recording:
        varying.trace.specialize(varying, is_for_text=is_for_text)
    return size_hint(size)


def identity(size: object) -> Hashable:
    """A key that is equal for sizes that are always equal. Hashing the size itself would specialize it."""
    return ("size", size.number) if type(size) is Size else size


def found_equal(a: int, b: int) -> bool:
    """Whether to take a shortcut that equal sizes allow. False needs no guard, and a likely coincidence is False."""
    symbols = [size.symbols if type(size) is Size else 0 for size in (a, b)]
    return size_hint(a) == size_hint(b) and symbols[0] == symbols[1] and a == b


def is_found_empty(size: int) -> bool:
    """Whether to leave out empty work. False needs no guard, since a run skips the launches that are empty."""
    return size_hint(size) == 0 and size == 0


def without_guards(function: Callable[[], Result]) -> Result:
    """Calls a function in which every size is `size_hint` itself, as for estimating costs."""
    context = copy_context()  # nothing has to be set back, so Ctrl-C cannot leave the guards off for later calls
    context.run(_uses_hints.set, True)
    return context.run(function)


def compute(opcode: SizeOp, *operands: Any) -> Any:
    """One instruction's result. It is recorded, without a guard, if an operand varies."""
    for operand in operands:
        if type(operand) is Size and operand.is_recording:
            return operand.trace.compute(opcode, *map(_plain, operands))
    return function_of(opcode)(*map(size_hint, operands))


def minimum(a: int, b: int) -> int:
    if type(a) is Size or type(b) is Size:
        return cast(int, compute(SizeOp.MINIMUM, a, b))
    return a if a < b else b


def maximum(a: int, b: int) -> int:
    if type(a) is Size or type(b) is Size:
        return cast(int, compute(SizeOp.MAXIMUM, a, b))
    return b if a < b else a


def is_less(a: int, b: int) -> int:
    """1 if a < b, and otherwise 0. Multiply such results for "and"."""
    if type(a) is Size or type(b) is Size:
        return cast(int, compute(SizeOp.LESS, a, b))
    return 1 if a < b else 0


def is_equal(a: int, b: int) -> int:
    """1 if a == b, and otherwise 0."""
    if type(a) is Size or type(b) is Size:
        return cast(int, compute(SizeOp.EQUAL, a, b))
    return 1 if a == b else 0


def select(condition: int, if_true: Result, if_false: Result) -> Result:
    """Chooses between two numbers. Both are computed at every size, so neither may divide by zero."""
    if type(condition) is Size:
        return cast(Result, compute(SizeOp.SELECT, condition, if_true, if_false))
    return if_true if condition else if_false


def bit_length(size: int) -> int:
    return cast(int, compute(SizeOp.BIT_LENGTH, size))


def next_power_of_two(size: int) -> int:
    """The least power of two that is greater than the size, which must not be negative."""
    return cast(int, compute(SizeOp.POWER_OF_TWO, bit_length(size)))
