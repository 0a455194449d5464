"""A size that varies between calls, and the few ways in which planning code treats one specially.

Planning code computes with a `Size` as with an int. Arithmetic gives another `Size`. A comparison gives the answer
for the sample, and records a guard: the plan then serves only the sizes that give the same answer. Any other use, such
as `range(size)`, *pins* it, with a guard that it keeps its value. So code that knows nothing of this is still right.
"""

import functools
import operator
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import numpy as np

from netconv.ir.sizes.polynomial import Polynomial

if TYPE_CHECKING:
    from netconv.ir.sizes.trace import Trace

    _Base = int
else:
    _Base = object  # C code would read an int's value without asking, and so without a guard

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LARGE = 1024
_is_sampling = ContextVar("is_sampling", default=False)


class Size(_Base):
    """Once its trace is closed, it is simply its value at the plan's current sizes."""

    def __init__(self, trace: "Trace", number: int, terms: Polynomial, symbols: int) -> None:
        self.trace, self.number, self.terms = trace, number, terms
        self.symbols = symbols  # a bit for each of the given sizes that it depends on

    @property
    def value(self) -> Any:
        """Without a guard. Shape arithmetic may make it a float."""
        return self.trace.values[self.number]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(size, int)` true, as it is for any proxy."""
        return type(self.value)

    @property
    def is_recording(self) -> bool:
        return self.trace.is_open and not _is_sampling.get()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(specialized, inputs), **options)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return -self if self < 0 else self


def _traced(name: str, sign: str, record: str, *, is_reflected: bool = False) -> Callable[[Size, Any], Any]:
    function = getattr(operator, name)

    def method(size: Size, other: Any) -> Any:
        other = int(other) if type(other) is bool or isinstance(other, np.integer) else other
        a, b = (other, size) if is_reflected else (size, other)
        if not size.is_recording or isinstance(other, str | None):
            return function(size_hint(a), size_hint(b))
        if type(size_hint(a)) is type(size_hint(b)) is int:
            return getattr(size.trace, record)(sign, function, a, b)
        return function(specialized(a), specialized(b))

    return method


def _pinning(name: str) -> Callable[..., Any]:
    def method(size: Size, *others: Any) -> Any:
        value, others = specialized(size), tuple(map(specialized, others))
        return getattr(float(value) if name.endswith("truediv__") else value, name)(*others)

    return method


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}.items():
    setattr(Size, f"__{_name}__", _traced(_name, _sign, "combine"))
    setattr(Size, f"__r{_name}__", _traced(_name, _sign, "combine", is_reflected=True))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Size, f"__{_name}__", _traced(_name, _sign, "compare"))
for _name in ("index", "int", "float", "hash", "repr", "format", "truediv", "rtruediv", "pow", "divmod", "rdivmod"):
    setattr(Size, f"__{_name}__", _pinning(f"__{_name}__"))


def varies(size: object) -> bool:
    return type(size) is Size


def size_hint(size: Result) -> Result:
    """Its present value, with no guard. Only for a choice that is right at any size, whichever way it goes."""
    return cast(Result, cast(Size, size).value) if type(size) is Size else size


def nominal(size: int) -> int:
    """For a choice that should not depend on which size came first: one that varies counts as large."""
    return _LARGE if varies(size) else size


def specialized(size: Result) -> Result:
    if type(size) is Size and (varying := cast(Size, size)).is_recording:
        varying.trace.pin(varying)
    return size_hint(size)


def identity(size: object) -> Hashable:
    """Equal for sizes that are always equal. Hashing the size itself would pin it."""
    return ("size", size.number) if type(size) is Size else size


def found_equal(a: int, b: int) -> bool:
    """For a shortcut that equal sizes allow. A no needs no guard, and a likely coincidence counts as a no."""
    symbols = [size.symbols if type(size) is Size else 0 for size in (a, b)]
    return size_hint(a) == size_hint(b) and symbols[0] == symbols[1] and a == b


def is_found_empty(size: int) -> bool:
    """For work that may as well be planned, and then skipped in a run where it is empty."""
    return size_hint(size) == 0 and size == 0


def without_guards(function: Callable[[], Result]) -> Result:
    """Calls a function in which every size is `size_hint` itself, as for estimating costs."""
    context = copy_context()  # nothing has to be set back, so Ctrl-C cannot leave the guards off for later plans
    context.run(_is_sampling.set, True)
    return context.run(function)


def at_each_size(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Runs a pure function anew for each size, so that its branches need no guards.

    It takes hashable positional arguments, and returns a number or a tuple of a fixed length.
    """

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        size = next((argument for argument in arguments if type(argument) is Size), None)
        if size is None:
            return function(*arguments)  # type: ignore[call-arg]
        if not size.is_recording:
            return function(*map(size_hint, arguments))  # type: ignore[call-arg]
        return size.trace.call(function, arguments)

    return traced  # type: ignore[return-value]
