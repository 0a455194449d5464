"""The operators of shape arithmetic, in the instructions of a size program.

Each formula gives what its operator's record gives with NumPy, rounding included. It takes single elements, which are
numbers or sizes. Where it cannot agree, as when an integer would wrap around, it raises NotKnownError.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from netconv.ir.ops.record import Call, Kind, Known, NotKnownError
from netconv.ir.ops.reductions import reduced_axes
from netconv.ir.ops.table import record_of
from netconv.ir.sizes import floats, size
from netconv.ir.sizes.size import select, size_hint, varies
from netconv.ir.types import FLOAT32, FLOAT64, Array, DType

_EXACT_IN_FLOAT64 = 2**53


class _Integers:
    add = staticmethod(operator.add)
    subtract = staticmethod(operator.sub)
    multiply = staticmethod(operator.mul)
    negate = staticmethod(operator.neg)
    minimum = staticmethod(size.minimum)
    maximum = staticmethod(size.maximum)
    is_less = staticmethod(size.is_less)
    is_equal = staticmethod(size.is_equal)
    total = staticmethod(sum)
    of = staticmethod(int)

    def divide(self, a: int, b: int) -> int:
        """Rounds towards zero."""
        quotient = size.maximum(a, -a) // size.maximum(b, -b)
        return select(size.is_equal(size.is_less(a, 0), size.is_less(b, 0)), quotient, -quotient)

    def remainder(self, a: int, b: int) -> int:
        return a - self.divide(a, b) * b

    def power(self, base: int, exponent: float) -> int:
        result = floats.power(floats.to_float(base), floats.to_float(exponent))
        if isinstance(exponent, float) and exponent % 1:
            result = floats.to_float(result, FLOAT32)
        whole = floats.to_integer(result)
        if not -_EXACT_IN_FLOAT64 < whole < _EXACT_IN_FLOAT64:
            raise NotKnownError
        return whole


class _Floats:
    negate = staticmethod(floats.negate)
    remainder = staticmethod(floats.remainder)
    is_less = staticmethod(floats.is_less)
    is_equal = staticmethod(floats.is_equal)
    of = staticmethod(float)

    def __init__(self, dtype: DType) -> None:
        # float16 is computed in float32.
        self.rounded = functools.partial(floats.to_float, dtype=FLOAT64 if dtype == FLOAT64 else FLOAT32)

    def add(self, a: float, b: float) -> float:
        return self.rounded(floats.add(a, b))

    def subtract(self, a: float, b: float) -> float:
        return self.rounded(floats.subtract(a, b))

    def multiply(self, a: float, b: float) -> float:
        return self.rounded(floats.multiply(a, b))

    def divide(self, a: float, b: float) -> float:
        return self.rounded(floats.divide(a, b))

    def minimum(self, a: float, b: float) -> float:
        return select(floats.is_less(b, a), b, a)

    def maximum(self, a: float, b: float) -> float:
        return select(floats.is_less(a, b), b, a)

    def power(self, base: float, exponent: float) -> float:
        return floats.power(base, floats.to_float(exponent))

    def total(self, numbers: list[float]) -> float:
        return self.rounded(functools.reduce(floats.add, numbers))


# Each takes the arithmetic of the first input's type, and then an element of each input.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": lambda on, x: on.maximum(x, on.negate(x)),
    "Add": lambda on, a, b: on.add(a, b),
    "Cast": lambda on, x: x,
    "Ceil": lambda on, x: floats.ceil(x),
    "Div": lambda on, a, b: on.divide(a, b),
    "Equal": lambda on, a, b: on.is_equal(a, b),
    "Floor": lambda on, x: floats.floor(x),
    "Greater": lambda on, a, b: on.is_less(b, a),
    "GreaterOrEqual": lambda on, a, b: 1 - on.is_less(a, b),
    "Less": lambda on, a, b: on.is_less(a, b),
    "LessOrEqual": lambda on, a, b: 1 - on.is_less(b, a),
    "Max": lambda on, *xs: functools.reduce(on.maximum, xs),
    "Mean": lambda on, *xs: on.divide(functools.reduce(on.add, xs), on.of(len(xs))),
    "Min": lambda on, *xs: functools.reduce(on.minimum, xs),
    "Mul": lambda on, a, b: on.multiply(a, b),
    "Neg": lambda on, x: on.negate(x),
    "Pow": lambda on, a, b: on.power(a, b),
    "Reciprocal": lambda on, x: on.divide(1.0, x),
    "Relu": lambda on, x: on.maximum(x, on.of(0)),
    "Round": lambda on, x: floats.round_to_even(x),
    "Sign": lambda on, x: on.is_less(on.of(0), x) - on.is_less(x, on.of(0)),
    "Sqrt": lambda on, x: on.rounded(floats.square_root(x)),
    "Sub": lambda on, a, b: on.subtract(a, b),
    "Sum": lambda on, *xs: functools.reduce(on.add, xs),
    "Where": lambda on, condition, a, b: a if condition else b,
}
# Each takes the arithmetic, and the list of the elements that make one result.
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceMax": lambda on, xs: functools.reduce(on.maximum, xs),
    "ReduceMean": lambda on, xs: on.divide(on.total(xs), on.of(len(xs))),
    "ReduceMin": lambda on, xs: functools.reduce(on.minimum, xs),
    "ReduceProd": lambda on, xs: functools.reduce(on.multiply, xs),
    "ReduceSum": lambda on, xs: on.total(xs),
}


def has_formula(call: Call) -> bool:
    if moved := _moved_inputs(call):
        return all(known.value is not None for p, known in enumerate(call.inputs) if known and p not in moved)
    return call.op in _FORMULAS


def apply_formula(call: Call) -> list[Array]:
    """The elements of each output, as arrays of objects."""
    if moved := _moved_inputs(call):
        return _move(call, moved)
    if any(math.isnan(size_hint(x)) for p in range(len(call.inputs)) if call.has(p) for x in call.sizes(p).flat):
        raise NotKnownError
    dtype = np.dtype(call.known(0).type.dtype)
    results = _FORMULAS[call.op](call, _Floats(dtype) if dtype.kind == "f" else _Integers())
    return [np.array([_converted(x, call.result_dtype) for x in results], object).reshape(call.result_shape)]


def _moved_inputs(call: Call) -> tuple[int, ...]:
    """The positions of the data inputs, if the operator only moves their elements."""
    if call.op == "Concat":
        return tuple(range(len(call.inputs)))
    if call.op in ("ScatterElements", "ScatterND") and call.attrs["reduction"] == "none":
        return 0, 2
    record = record_of(call.op)
    is_rearranging = record.sizes and record.kind in (Kind.VIEW, Kind.OTHER) and 0 not in record.structural
    return (0,) if is_rearranging or call.op in ("Pad", "Split") else ()


def _move(call: Call, moved: tuple[int, ...]) -> list[Array]:
    """Moves the elements' numbers with the operator's own evaluation, and then looks the elements up."""
    inputs, elements = list(call.inputs), list[Any]()
    if call.op == "Pad":  # its fill value is element 0
        elements.append(call.value(2).item() if call.has(2) else call.result_dtype.type().item())
        inputs[2:3] = [None]
    for position in moved:
        given = call.sizes(position)
        inputs[position] = Known.of(np.arange(given.size).reshape(given.shape) + len(elements))
        elements.extend(given.flat)
    results: Any = record_of(call.op).evaluate(replace(call, inputs=inputs))  # type: ignore[misc]
    listed = results if isinstance(results, list) else [results]
    return [
        np.array([elements[number] for number in numbers.flat], object).reshape(numbers.shape) for numbers in listed
    ]


def _converted(number: Any, dtype: DType) -> Any:
    is_float = isinstance(number, float)
    if dtype.kind == "f":
        return floats.to_float(number, dtype)
    if dtype.kind == "b":
        return 1 - (floats.is_equal(number, 0.0) if is_float else size.is_equal(number, 0))
    whole = floats.to_integer(number) if is_float else number
    largest = min(np.iinfo(dtype).max, 2**63 - 1) if varies(whole) else np.iinfo(dtype).max
    if not np.iinfo(dtype).min <= whole <= largest:
        raise NotKnownError
    return whole


def _elementwise(call: Call, on: Any, formula: Callable[..., Any] | None = None) -> list[Any]:
    operands = [np.broadcast_to(call.sizes(p), call.result_shape).flat for p in range(len(call.inputs))]
    return [(formula or _ELEMENTWISE[call.op])(on, *elements) for elements in zip(*operands, strict=True)]


def _mod(call: Call, on: Any) -> list[Any]:
    if call.attrs["fmod"]:
        return _elementwise(call, on, lambda on, a, b: on.remainder(a, b))
    if isinstance(on, _Floats):
        raise NotKnownError
    return _elementwise(call, on, lambda on, a, b: a % b)


def _clip(call: Call, on: Any) -> list[Any]:
    results = list(call.sizes(0).flat)
    for position, limit in ((1, on.maximum), (2, on.minimum)):
        if call.has(position):
            results = [limit(x, call.sizes(position).item()) for x in results]
    return results


def _reduction(call: Call, on: Any) -> list[Any]:
    x, axes = call.sizes(0), reduced_axes(call)
    rows = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim)).reshape(math.prod(call.result_shape), -1)
    return [_REDUCTIONS[call.op](on, list(row)) for row in rows]


def _running_total(call: Call, on: Any) -> list[Any]:
    x, (axis,) = call.sizes(0).copy(), call.integers(1)
    rows = np.moveaxis(x, axis, -1)[..., :: -1 if call.attrs["reverse"] else 1]
    for index in np.ndindex(rows.shape[:-1]):
        totals = list(itertools.accumulate(rows[index], on.add))
        rows[index] = np.array([on.of(0), *totals[:-1]] if call.attrs["exclusive"] else totals, object)
    return list(x.flat)


def _range(call: Call, on: Any) -> list[Any]:
    start, delta = call.sizes(0).item(), call.sizes(2).item()
    return [on.add(start, on.multiply(on.of(step), delta)) for step in range(call.result_shape[0])]


_FORMULAS: dict[str, Callable[[Call, Any], list[Any]]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    "Clip": _clip,
    "CumSum": _running_total,
    "Mod": _mod,
    "Range": _range,
}
