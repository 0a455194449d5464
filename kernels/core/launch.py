"""One kernel launch: its source, its arguments and its sizes.

A template names its integers the same way whether they are defined (a #define, so each value has a program of its
own) or passed in (an argument). Whatever varies with the input's size must be passed in.
No text of the user's ever reaches a kernel's source.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from netconv.base.range_flags import FAILED, KEPT, LOST, MIXED, OVERFLOWED
from netconv.ir.sizes.size import found_equal, varies
from netconv.ir.types import FLOAT16, FLOAT32, FLOAT64, INT32, NARROW_INTEGERS, DType, Shape
from netconv.kernels.core.formula import (
    RESULT,
    VALUE_TYPES,
    Argument,
    Checked,
    Expression,
    Lookup,
    Opcode,
    Output,
    Rounded,
    variable_type,
    walk,
)
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.templates import render
from netconv.kernels.core.view import View

# Stands for the integer in which a launch records how its values fit the half that they are stored as, whether an
# index was out of range, and whether an outlier has reached outputs that do not depend on it.
RANGE_FLAGS = View.empty((), INT32)
_SAMPLED_VALUES = 2048


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    arguments: tuple[View | int, ...]  # a view stands for two arguments: its buffer and its offset
    extents: Shape  # the work-items that the kernel needs; it ignores any further ones
    local_size: Shape
    requires_local_size: bool = False  # its work-items cooperate, so it takes no other local size
    uses_float64: bool = False  # it computes in double, so the device must support that

    @property
    def global_size(self) -> Shape:
        return tuple(map(round_up, self.extents, self.local_size))


class _VectorAccess(NamedTuple):
    """Selects the prelude's functions that load and store a tensor's vectors."""

    dtype: str
    is_aligned: bool = False

    @property
    def element_type(self) -> str:
        return "half" if self.dtype == "float16" else VALUE_TYPES[self.dtype]

    @property
    def name(self) -> str:
        return f"aligned_{self.element_type}" if self.is_aligned else self.element_type


class _Parameter(NamedTuple):
    name: str
    dtype: str | None = None  # None for an integer
    written: bool = False
    access: _VectorAccess | None = None
    per_lane: int = 1  # how many of the view's elements are packed in one element of the kernel's pointer


class _Line(NamedTuple):
    """One variable of an epilogue. With an operand, it is a load, and `code` is an offset to add to the address."""

    type: str
    name: str
    code: str
    operand: str
    is_vector: bool


class _Epilogue(NamedTuple):
    rank: int
    vectors: bool
    result_type: str
    lines: tuple[_Line, ...]
    value: str
    is_watched: bool


class LaunchBuilder:
    """Collects a template's constants, arguments and epilogues, and makes the launch."""

    def __init__(
        self,
        template: str,
        target: Target,
        lanes: int | None = None,
        *,
        moves_bits: bool = False,
        defines_channels: bool = False,
    ) -> None:
        """A kernel that `moves_bits` computes nothing on float64, and so takes it as a 64-bit integer.

        One that `defines_channels` has its widths and the strides between pixels in its source. That saves the
        arithmetic of addresses, but takes a program for each number of channels.
        """
        self.defines_channels = defines_channels
        self._moves_bits = moves_bits
        self._template = template
        self.target = target
        self.lanes = lanes or target.lanes
        self._defines: dict[str, int | str] = {"LANES": self.lanes}
        self._passed: dict[str, View | int] = {}
        self._tensors: dict[str, _Parameter] = {}
        self._opcodes: set[Opcode] = set()
        self._uses_float64 = False
        self._context: dict[str, Any] = {"store": None, "inner": (), "integers": False, "dot": None, "half": False}

    def sum_integers(self, dot: str | None = None) -> None:
        """Makes the kernel's sums integers. Call it before passing any tensor.

        `dot` names an instruction of dot_instructions.cl, if the kernel multiplies packed lanes.
        """
        self._context |= {"integers": True, "dot": dot or self._context["dot"]}

    def multiply_in_half(self) -> None:
        """Makes half the type of the operands. The kernel must report a sum that overflows, with REPORT_MIXING."""
        self._context["half"] = True
        self.define(RUN_VEC4S=8)  # a longer sum in half would lose too many digits
        self.report_mixing()

    def define(self, **values: int | str) -> None:
        """Writes the values into the source as macros."""
        self._defines |= {name: value if isinstance(value, str) else int(value) for name, value in values.items()}

    def pass_in(self, **values: int) -> None:
        """Passes the values as arguments of the kernel."""
        self._passed |= {name: value if varies(value) else int(value) for name, value in values.items()}

    def define_if(self, is_static: bool, **values: int) -> None:
        """Defines the values if they are static, and otherwise passes them in."""
        if is_static:
            self.define(**values)
        else:
            self.pass_in(**values)

    def pass_each(self, prefix: str, axes: Iterable[object], values: Iterable[int]) -> None:
        self.pass_in(**{f"{prefix}{axis}": value for axis, value in zip(axes, values, strict=True)})

    def define_each(self, prefix: str, axes: Iterable[object], values: Iterable[int | str]) -> None:
        self.define(**{f"{prefix}{axis}": value for axis, value in zip(axes, values, strict=True)})

    def tensor(
        self, name: str, view: View, axes: Iterable[object] | None = None, written: bool = False, shifted: bool = False
    ) -> None:
        """Passes a pointer, and a stride `name_axis` for each axis. A broadcast or innermost stride is defined.

        Vectors must start at multiples of their length along their axis, unless the tensor is `shifted`.
        """
        if view.storage.is_counter:
            self.pass_in(**{f"{name}_offset": view.offset})
            self.define(**{f"{name}_read(index)": f"({name}_offset + (index))"})
        else:
            self._passed[name] = view
            self._tensors[name] = _Parameter(name, self._use_type(view).name, written, self._access(view, shifted))
        labels = list(range(view.rank) if axes is None else axes)
        for position, label in enumerate(labels):
            stride = view.strides[position]
            is_static = found_equal(stride, 0) or (found_equal(stride, 1) and position == view.rank - 1)
            is_static |= self.defines_channels and position == view.rank - 2 and not varies(stride)
            self.define_if(is_static, **{f"{name}_{label}": stride})

    def packed_tensor(self, name: str, view: View, axes: Iterable[object]) -> None:
        """Passes a tensor of narrow integers, which the kernel reads as packed 32-bit lanes along the last axis."""
        per_lane = INT32.itemsize // view.dtype.itemsize
        self.tensor(name, replace(view, strides=(*(stride // per_lane for stride in view.strides[:-1]), 1)), axes)
        self._passed[name] = view
        self._tensors[name] = _Parameter(name, "int32", False, _VectorAccess("int32"), per_lane)

    def _access(self, view: View, shifted: bool) -> _VectorAccess | None:
        if view.dtype in (FLOAT16, FLOAT32):
            # A GPU makes one 16-byte access of a vector only if it is told that the address is aligned.
            is_aligned = self.target.family == "gpu" and self.lanes > 1 and not shifted and view.aligns(self.lanes)
            return _VectorAccess(view.dtype.name, is_aligned)
        if self.lanes > 1 and (view.dtype in NARROW_INTEGERS or (view.dtype == INT32 and self._context["integers"])):
            return _VectorAccess(view.dtype.name)
        return None

    def _use_type(self, part: Expression) -> DType:
        """Returns the type that the kernel sees. A kernel that sees any float64 does all its arithmetic in double."""
        if part.dtype == FLOAT64:
            if self._moves_bits:
                return np.dtype(np.uint64)
            self._uses_float64 = True
        return part.dtype

    def width(self, extent: int, *, is_static: bool, prefix: str = "") -> None:
        """Sets the extent of the axis that vectors run along."""
        self.define_if(is_static and self.defines_channels, **{f"{prefix}WIDTH": extent})
        self.define_if(is_static or self.lanes == 1, **{f"{prefix}TAIL": extent % self.lanes})

    def output(self, output: Output, *, vectors: bool = True) -> None:
        """Defines STORE(result, index, ...), which applies the output's expression and stores."""
        self.tensor("y", output.view, written=True)
        if output.view.storage.is_narrowed:
            self.tensor("range", RANGE_FLAGS, written=True)
            self.define(OVERFLOWED=OVERFLOWED, KEPT=KEPT, LOST=LOST)
            self.pass_in(SAMPLED=(2**31 - 1) // ceil_div(output.view.size, _SAMPLED_VALUES))
        self._context["store"] = self._epilogue(output, "t", vectors and self.lanes > 1)

    def report_mixing(self) -> None:
        """Defines REPORT_MIXING, with which a kernel asks for the run to be repeated on kernels that do not mix."""
        self.tensor("range", RANGE_FLAGS, written=True)
        self.define(REPORT_MIXING=f"atomic_or(range, {MIXED})")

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
            operand = ""
            if isinstance(part, View):
                operand, code = f"{name}_operand", "0"
                self.tensor(operand, part, shifted=part in tables)
            elif isinstance(part, Lookup):
                base, code = (names[argument] for argument in part.arguments)
                operand = f"{base}_operand"
            elif isinstance(part, Argument):
                code = f"{name}_argument"
                self.pass_in(**{code: part.value})
            else:
                if isinstance(part, Checked):
                    self.tensor("range", RANGE_FLAGS, written=True)
                    self.define(FAIL=f"atomic_or(range, {FAILED})")
                self._opcodes.add(part.opcode)
                code = part.code.format(*(widened(each) if part in wide else names[each] for each in part.arguments))
            c_type = "vec" if part in wide else variable_type(self._use_type(part))
            lines.append(_Line(c_type, name, code, operand, part in wide))
        value = output.expression
        if vectors:
            if isinstance(value, Rounded) and output.view.dtype.kind != "f":
                value = value.arguments[0]  # storing the vector rounds it
            result_type = "ivec" if output.keeps_integers else "vec"
            stored = f"({result_type})({names[value]})"
        else:
            result_type = str(self._defines.get("RESULT_TYPE", "real"))
            stored = names[value]
        return _Epilogue(output.view.rank, vectors, result_type, tuple(lines), stored, output.view.storage.is_narrowed)

    def launch(self, *extents: int, group: Shape | None = None, **context: Any) -> Launch:
        """Renders the template with `context`. `group` is the work-group size, for a kernel that requires one."""
        assert self.lanes == 1 or not self._uses_float64
        source = render(
            self._template,
            defines=tuple(self._defines.items()),
            parameters=tuple(self._tensors.get(name) or _Parameter(name) for name in self._passed),
            opcodes=frozenset(self._opcodes),
            uses_float64=self._uses_float64,
            lanes=self.lanes,
            on_cpu=self.target.family == "cpu",
            cpu_compiler=self.target.cpu_compiler and not self._uses_float64,
            divides_exactly=self.target.divides_exactly,
            **self._context,
            **context,
        )
        return Launch(
            self._template,
            source,
            tuple(self._passed.values()),
            extents,
            local_size=group or self.target.work_group(extents),
            requires_local_size=group is not None,
            uses_float64=self._uses_float64,
        )
