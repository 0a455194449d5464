"""One kernel launch: its source, its arguments and its sizes.

A template names its integers the same way whether they are `fixed` (a #define, so a program of
their own) or `passed` (an argument). Whatever varies with the input's size must be passed.
No text of the user's ever reaches a kernel's source.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from netconv.ir.sizes.size import found_equal, varies
from netconv.ir.types import INT32, NARROW_INTEGERS, Shape
from netconv.kernels.core.formula import (
    RESULT,
    VALUE_TYPES,
    Argument,
    Checked,
    Expression,
    Lookup,
    Output,
    Rounded,
    walk,
)
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.view import View

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(sorted(path.parent for path in Path(__file__).parents[1].glob("*/__init__.py"))),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


# Stands for the integer in which a launch records how its values fit the half that they are stored as, whether an
# index was out of range, and whether an outlier has reached outputs that do not depend on it.
RANGE_FLAGS = View.empty((), INT32)
OVERFLOWED, KEPT, LOST, FAILED, MIXED = 1, 2, 4, 8, 16
# What makes a source compute in double: its types, the suffixes of its literals, and those of OpenCL's constants.
_SINGLE = re.compile(r"(?<!_type )\bfloat\b|(?<=\d)f\b|(?<=[A-Z\d])_F\b")
_SAMPLED_VALUES = 2048


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    arguments: tuple[View | int, ...]  # a view stands for two: its buffer and its offset
    extents: Shape  # the work-items that it needs; kernels guard against more
    local_size: Shape
    requires_local_size: bool = False  # its work-items cooperate, so it takes no other local size

    @property
    def global_size(self) -> Shape:
        return tuple(map(round_up, self.extents, self.local_size))


class _Parameter(NamedTuple):
    name: str
    dtype: str | None = None  # None for an integer
    written: bool = False
    access: str | None = None  # which of the prelude's functions move its vectors
    per_word: int = 1  # the elements of its view in each of the kernel's


class _Line(NamedTuple):
    """One value in STORE. With an operand, it is a load, and `code` is a further offset."""

    type: str
    name: str
    code: str
    operand: str = ""


class _Epilogue(NamedTuple):
    rank: int
    vectors: bool
    result_type: str
    lines: tuple[_Line, ...]
    value: str
    is_watched: bool


class LaunchBuilder:
    """Collects what a template needs, and makes the launch."""

    def __init__(self, template: str, target: Target, lanes: int | None = None, *, moves_bits: bool = False) -> None:
        """A kernel that `moves_bits` computes nothing on float64, and so takes it as an integer."""
        self._type_names = {"float64": "uint64"} if moves_bits else {}
        self._template = template
        self._target = target
        self.lanes = lanes or target.lanes
        self._fixed: dict[str, int | str] = {"LANES": self.lanes}
        self._passed: dict[str, View | int] = {}
        self._tensors: dict[str, _Parameter] = {}
        self._context: dict[str, Any] = {"store": None, "inner": (), "integers": False, "dot": None}

    def sum_integers(self, dot: str | None = None) -> None:
        """Comes before any tensor. `dot` names one of the spellings in dots.cl, if the kernel multiplies words."""
        self._context |= {"integers": True, "dot": dot}

    def fix(self, **values: int | str) -> None:
        self._fixed |= {name: value if isinstance(value, str) else int(value) for name, value in values.items()}

    def give(self, **values: int) -> None:
        self._passed |= {name: value if varies(value) else int(value) for name, value in values.items()}

    def give_each(self, prefix: str, axes: Iterable[object], values: Iterable[int]) -> None:
        self.give(**{f"{prefix}{axis}": value for axis, value in zip(axes, values, strict=True)})

    def fix_each(self, prefix: str, axes: Iterable[object], values: Iterable[int | str]) -> None:
        self.fix(**{f"{prefix}{axis}": value for axis, value in zip(axes, values, strict=True)})

    def tensor(
        self, name: str, view: View, axes: Iterable[object] | None = None, written: bool = False, shifted: bool = False
    ) -> None:
        """Passes a pointer, and a stride `name_axis` for each axis. A broadcast or innermost stride is fixed.

        Vectors must start at multiples of their length along their axis, unless the tensor is `shifted`.
        """
        if view.storage.is_counter:
            self.give(**{f"{name}_offset": view.offset})
            self.fix(**{f"{name}_read(index)": f"({name}_offset + (index))"})
        else:
            dtype = self._type_name(view)
            access = {"float16": "half", "float32": "float", "float64": "float"}.get(dtype)
            # A GPU makes one 16-byte access of a vector only if it is told that the address is aligned.
            if access and self._target.family == "gpu" and self.lanes > 1 and not shifted and view.aligns(self.lanes):
                access = f"aligned_{access}"
            if self.lanes > 1 and (view.dtype in NARROW_INTEGERS or (dtype == "int32" and self._context["integers"])):
                access = VALUE_TYPES[dtype]
            self._passed[name], self._tensors[name] = view, _Parameter(name, dtype, written, access)
        labels = list(range(view.rank) if axes is None else axes)
        for position, label in enumerate(labels):
            stride = view.strides[position]
            is_fixed = found_equal(stride, 0) or (found_equal(stride, 1) and position == view.rank - 1)
            (self.fix if is_fixed else self.give)(**{f"{name}_{label}": stride})

    def words(self, name: str, view: View, axes: Iterable[object]) -> None:
        """As `tensor`, for narrow integers that the kernel reads as 32-bit words along the last axis."""
        length = INT32.itemsize // view.dtype.itemsize
        self.tensor(name, replace(view, strides=(*(stride // length for stride in view.strides[:-1]), 1)), axes)
        self._passed[name], self._tensors[name] = view, _Parameter(name, "int32", False, "int", length)

    def _type_name(self, part: Expression) -> str:
        return self._type_names.get(part.dtype.name, part.dtype.name)

    def width(self, extent: int, *, is_static: bool, prefix: str = "") -> None:
        """Sets the extent of the axis that vectors run along."""
        self.give(**{f"{prefix}WIDTH": extent})
        (self.fix if is_static or self.lanes == 1 else self.give)(**{f"{prefix}TAIL": extent % self.lanes})

    def output(self, output: Output, *, vectors: bool = True) -> None:
        """Defines STORE(result, index, ...), which applies the output's expression and stores."""
        self.tensor("y", output.view, written=True)
        if output.view.storage.is_narrowed:
            self.tensor("range", RANGE_FLAGS, written=True)
            self.fix(OVERFLOWED=OVERFLOWED, KEPT=KEPT, LOST=LOST)
            self.give(SAMPLED=(2**31 - 1) // ceil_div(output.view.size, _SAMPLED_VALUES))
        self._context["store"] = self._epilogue(output, "t", vectors and self.lanes > 1)

    def report_mixing(self) -> None:
        """Defines REPORT_MIXING, with which a kernel asks for the run to be repeated on kernels that do not mix."""
        self.tensor("range", RANGE_FLAGS, written=True)
        self.fix(REPORT_MIXING=f"atomic_or(range, {MIXED})")

    def inner_output(self, output: Output, name: str = "INNER", *, vectors: bool = True) -> None:
        """Defines FINISH_`name`(variable, index, ...) for a layer in the middle of a kernel. It stores nothing."""
        self._context["inner"] += ((name, self._epilogue(output, f"{name.lower()}_", vectors)),)

    def _epilogue(self, output: Output, prefix: str, vectors: bool) -> _Epilogue:
        assert output.suits_vectors or output.keeps_integers or not vectors
        wide = output.varying_parts() if vectors else set()
        names: dict[Expression, str] = {RESULT: "result"}

        def widened(part: Expression) -> str:
            return names[part] if part in wide or part.dtype.kind != "f" else f"((vec)({names[part]}))"

        lines: list[_Line] = []
        tables = {part.arguments[0] for part in walk(output.expression) if isinstance(part, Lookup)}
        for part in walk(output.expression):
            if part is RESULT:
                continue
            names[part] = name = f"{prefix}{len(lines)}"
            kind = "vec" if part in wide else VALUE_TYPES[self._type_name(part)]
            if isinstance(part, View):
                self.tensor(f"{name}_operand", part, shifted=part in tables)
                lines.append(_Line(kind, name, "0", f"{name}_operand"))
            elif isinstance(part, Lookup):
                base, offset = (names[argument] for argument in part.arguments)
                lines.append(_Line(kind, name, offset, f"{base}_operand"))
            elif isinstance(part, Argument):
                self.give(**{f"{name}_argument": part.value})
                lines.append(_Line(kind, name, f"{name}_argument"))
            else:
                if isinstance(part, Checked):
                    self.tensor("range", RANGE_FLAGS, written=True)
                    self.fix(FAIL=f"atomic_or(range, {FAILED})")
                arguments = (widened(argument) if part in wide else names[argument] for argument in part.arguments)
                lines.append(_Line(kind, name, part.code.format(*arguments)))
        result_type = "ivec" if output.keeps_integers else "vec"
        result_type = result_type if vectors else str(self._fixed.get("RESULT_TYPE", "float"))
        value = output.expression
        value = (
            value.arguments[0] if vectors and isinstance(value, Rounded) and output.view.dtype.kind != "f" else value
        )
        stored = f"({result_type})({names[value]})" if vectors else names[value]
        return _Epilogue(output.view.rank, vectors, result_type, tuple(lines), stored, output.view.storage.is_narrowed)

    def launch(self, *extents: int, group: Shape | None = None, **context: Any) -> Launch:
        """`group` is for kernels whose work-items cooperate."""
        parameters = tuple(self._tensors.get(name) or _Parameter(name) for name in self._passed)
        context |= self._context | {"fixed": tuple(self._fixed.items()), "parameters": parameters}
        doubles = any(parameter.dtype == "float64" for parameter in parameters)
        assert self.lanes == 1 or not doubles
        context["cpu_compiler"] = self._target.cpu_compiler and not doubles
        context["divides_exactly"] = self._target.divides_exactly
        source = _render(self._template, doubles, lanes=self.lanes, on_cpu=self._target.family == "cpu", **context)
        local_size = group or self._target.work_group(extents)
        return Launch(self._template, source, tuple(self._passed.values()), extents, local_size, group is not None)


@lru_cache(maxsize=4096)
def _render(template: str, doubles: bool, **context: Any) -> str:
    """A kernel that touches float64 does all of its arithmetic in double."""
    parts = (_TEMPLATES.get_template(f"{name}.cl") for name in ("prelude", template))
    source = "\n".join(part.render(value_types=VALUE_TYPES, **context) for part in parts)
    if not doubles:
        return source
    widened = _SINGLE.sub(lambda found: "double" * (found[0] == "float"), source)
    return f"#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n{widened}"
