"""Elementwise work as an expression, which any kernel can apply as it stores a result."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

import numpy as np

from netconv.ir.sizes.size import found_equal
from netconv.ir.types import FLOAT32, FLOAT64, INT32, NARROW_INTEGERS, DType, Shape
from netconv.kernels.core.view import View

# The C type of a value of each element type. float16 is only a storage format, and only Cast decodes bfloat16.
VALUE_TYPES = {
    "bfloat16": "ushort",
    "bool": "uchar",
    "float16": "float",
    "float32": "float",
    "float64": "double",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "uint16": "ushort",
    "uint32": "uint",
    "uint64": "ulong",
}


def computed_type(dtype: DType) -> DType:
    """The type in which values of an element type are computed: float32 for the 16-bit floats."""
    return FLOAT32 if dtype.kind == "f" and dtype != FLOAT64 else dtype


def variable_type(dtype: DType) -> str:
    """The C type of a variable that holds such a value. Every float has the kernel's compute type, `real`."""
    return "real" if dtype.kind == "f" else VALUE_TYPES[dtype.name]


class Opcode(Enum):
    """What a term computes, for the code that needs to recognize it."""

    OTHER = auto()
    ADD = auto()
    MULTIPLY = auto()
    MULTIPLY_ADD = auto()
    RELU = auto()
    AT_LEAST = auto()  # of a value and its bound, as is the next
    AT_MOST = auto()
    RANDOM_BITS = auto()
    DOUBLE_BITS = auto()  # converts between a float and the bits of a double


@dataclass(frozen=True, eq=False)
class Term:
    """One operation of an expression.

    `code` is OpenCL C, with {0}, {1} and so on for the arguments. Code that may run on float64 writes `real` for the
    type and REAL(0.5) for a literal. Code that has only floats must suit vectors too.
    """

    code: str
    arguments: tuple["Expression", ...] = ()
    dtype: DType = FLOAT32
    opcode: Opcode = field(default=Opcode.OTHER, kw_only=True)


@dataclass(frozen=True, eq=False)
class Scalar(Term):
    """A term that has no vector form."""


@dataclass(frozen=True, eq=False)
class Widened(Term):
    """A narrow integer converted to a float, which is how vectors read it."""


@dataclass(frozen=True, eq=False)
class Rounded(Term):
    """A term that rounds its first argument to a whole number.

    Storing a vector as narrow integers rounds the same way.
    """


@dataclass(frozen=True, eq=False)
class OnBits(Scalar):
    """A term that takes or returns a float64 as its bits. It is never combined with other terms."""


@dataclass(frozen=True, eq=False)
class Checked(Scalar):
    """A term whose code may evaluate FAIL, which fails the run with the message `problem`.

    The code must still give a harmless value, since the kernel goes on.
    """

    problem: str = ""


@dataclass(frozen=True, eq=False)
class Argument(Term):
    """An integer that follows the input's size, and so must stay out of the source."""

    value: int = 0


@dataclass(frozen=True, eq=False)
class Number(Term):
    """A float that stays out of the source, so that layers which differ in it share a program."""

    value: float = 0.0


@dataclass(frozen=True, eq=False)
class Literal(Term):
    """A finite float that is written into the source."""

    value: float = 0.0


@dataclass(frozen=True, eq=False)
class Lookup(Term):
    """The element that lies `arguments[1]` elements past the one that the view `arguments[0]` gives.

    If the term is a float and the element is a narrow integer, it is converted.
    """


Expression = Term | View

# What the kernel itself computed, such as a convolution's sum.
RESULT = Term("result")


def term(code: str, *arguments: Expression, dtype: DType | None = None, opcode: Opcode = Opcode.OTHER) -> Term:
    """Makes a term. Its type is by default a float that is as wide as its widest argument."""
    if dtype is None:
        dtype = FLOAT64 if any(part.dtype == FLOAT64 for part in arguments) else FLOAT32
    return Term(code, arguments, dtype, opcode=opcode)


def plus(a: Expression, b: Expression, dtype: DType | None = None) -> Term:
    return term("{0} + {1}", a, b, dtype=dtype, opcode=Opcode.ADD)


def times(a: Expression, b: Expression, dtype: DType | None = None) -> Term:
    return term("{0} * {1}", a, b, dtype=dtype, opcode=Opcode.MULTIPLY)


def multiply_add(a: Expression, b: Expression, c: Expression) -> Term:
    """Makes a * b + c as one term, since compilers fuse the two operations only within a statement."""
    return term("{0} * {1} + {2}", a, b, c, opcode=Opcode.MULTIPLY_ADD)


def argument(value: int) -> Term:
    return Argument("", dtype=INT32, value=value)


def number(value: float) -> Term:
    return Number("as_float({0})", (argument(int(np.float32(value).view(INT32))),), value=value)


def as_float(value: Expression) -> Expression:
    return value if value.dtype.kind == "f" else Widened("{0}", (value,))


def lookup(base: View, offset: Expression) -> Term:
    """Reads the element `offset` elements past `base`. The caller must keep the offset inside the storage."""
    return Lookup("", (base, offset), base.dtype)


def literal(value: float, dtype: DType = FLOAT32) -> Term:
    """A constant that is written into the kernel's source."""
    if dtype.kind != "f":
        # As an unsigned bit pattern, because C has no literal for the lowest long.
        return Term(f"({VALUE_TYPES[dtype.name]}){int(value) % 2**64}UL", dtype=dtype)
    if math.isnan(value):
        return Term("NAN", dtype=dtype)
    if math.isinf(value):
        return Term("INFINITY" if value > 0 else "-INFINITY", dtype=dtype)
    value = float(value if dtype == FLOAT64 else np.float32(value))
    return Literal(f"REAL({value!r})", dtype=dtype, value=value)


def walk(expression: Expression) -> Iterator[Expression]:
    """Yields each distinct part of an expression, after its arguments."""
    seen: set[Expression] = set()

    def visit(part: Expression) -> Iterator[Expression]:
        if part not in seen:
            seen.add(part)
            for argument in part.arguments if isinstance(part, Term) else ():
                yield from visit(argument)
            yield part

    return visit(expression)


def substitute(expression: Expression, replacements: Mapping[Expression, Expression]) -> Expression:
    new: dict[Expression, Expression] = {}
    for part in walk(expression):
        if part in replacements:
            new[part] = replacements[part]
        elif isinstance(part, Term) and part.arguments:
            new[part] = replace(part, arguments=tuple(new[argument] for argument in part.arguments))
        else:
            new[part] = part
    return new[expression]


def operands(expression: Expression) -> list[View]:
    """Lists the views that an expression reads."""
    return [part for part in walk(expression) if isinstance(part, View)]


@dataclass(frozen=True)
class Output:
    """The view that a kernel stores into, and the expression that it stores. The operands have the view's shape."""

    view: View
    expression: Expression = RESULT

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def views(self) -> list[View]:
        return [self.view, *operands(self.expression)]

    def varying_parts(self) -> set[Expression]:
        """Returns the parts that change along the last axis. The rest stay scalars in a kernel that uses vectors."""
        varying: set[Expression] = {RESULT}
        for part in walk(self.expression):
            if isinstance(part, View):
                if not found_equal(part.strides[-1], 0):
                    varying.add(part)
            elif not varying.isdisjoint(part.arguments):
                varying.add(part)
        return varying

    @property
    def suits_vectors(self) -> bool:
        """Whether vectors can compute the output. They hold floats, but can load and store narrow integers."""
        varying = self.varying_parts()
        terms = [part for part in varying if isinstance(part, Term)]
        read = (t.arguments[1:] if isinstance(t, Widened | Lookup) else t.arguments for t in terms)
        computed = [*terms, *(part for arguments in read for part in varying.intersection(arguments))]
        moved = [self.view, *varying]
        if self.view.dtype.kind != "f":
            moved.append(self.expression)
        return (
            all(part.dtype.kind == "f" and not isinstance(part, Scalar) for part in computed)
            and all(part.dtype.kind == "f" or part.dtype in NARROW_INTEGERS for part in moved)
            and not any(part.dtype == FLOAT64 for part in (self.view, *walk(self.expression)))
        )

    @property
    def keeps_integers(self) -> bool:
        """Whether the output stores an integer kernel's sums as they are."""
        return self.expression is RESULT and self.view.dtype == INT32

    def of(self, value: Expression) -> Self:
        """Returns the output that computes `value` from the kernel's result, and applies its own expression to that."""
        fitted = substitute(value, {view: view.broadcast(self.shape) for view in operands(value)})
        return type(self)(self.view, substitute(self.expression, {RESULT: fitted}))

    def with_views(self, views: Sequence[View]) -> Self:
        replacements: dict[Expression, Expression] = dict(zip(self.views[1:], views[1:], strict=True))
        return type(self)(views[0], substitute(self.expression, replacements))

    def map(self, change: Callable[[View], View]) -> Self:
        """Applies one change of view, such as a permutation, to the destination and every operand."""
        return self.with_views([change(view) for view in self.views])
