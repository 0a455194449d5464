"""One kernel launch: its source, its arguments and its sizes.

A template names its integers the same way whether they are `fixed` (a #define, so a program of
their own) or `passed` (an argument). Whatever varies with the input's size must be passed.
No text of the user's ever reaches a kernel's source.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from netconv.kernels.formula import RESULT, VALUE_TYPES, Argument, Expression, Lookup, Output, walk
from netconv.kernels.target import Target
from netconv.kernels.view import View
from netconv.model.types import Shape

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    arguments: tuple[View | int, ...]  # a view stands for two: its buffer and its offset
    global_size: Shape  # kernels guard against its being rounded up
    local_size: Shape | None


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


class Call:
    """Collects what a template needs, and makes the launch."""

    def __init__(self, template: str, target: Target, lanes: int | None = None) -> None:
        self._template = template
        self._target = target
        self.lanes = lanes or target.lanes
        self._fixed: dict[str, int | str] = {"LANES": self.lanes}
        self._passed: dict[str, View | int] = {}
        self._written: set[str] = set()
        self._context: dict[str, Any] = {"store": None, "inner": None}

    def fix(self, **values: int | str) -> None:
        self._fixed |= {name: value if isinstance(value, str) else int(value) for name, value in values.items()}

    def give(self, **values: int) -> None:
        self._passed |= {name: int(value) for name, value in values.items()}

    def give_each(self, prefix: str, axes: Iterable[object], values: Iterable[int]) -> None:
        self.give(**{f"{prefix}{axis}": value for axis, value in zip(axes, values, strict=True)})

    def fix_each(self, prefix: str, axes: Iterable[object], values: Iterable[int]) -> None:
        self.fix(**{f"{prefix}{axis}": value for axis, value in zip(axes, values, strict=True)})

    def tensor(self, name: str, view: View, axes: Iterable[object] | None = None, written: bool = False) -> None:
        """Passes a pointer, and a stride `name_axis` for each axis. A broadcast or innermost stride is fixed."""
        self._passed[name] = view
        if written:
            self._written.add(name)
        labels = list(range(view.rank) if axes is None else axes)
        for position, label in enumerate(labels):
            stride = view.strides[position]
            is_fixed = stride == 0 or (stride == 1 and position == view.rank - 1)
            (self.fix if is_fixed else self.give)(**{f"{name}_{label}": stride})

    def width(self, extent: int, *, is_static: bool, prefix: str = "") -> None:
        """Sets the extent of the axis that vectors run along."""
        self.give(**{f"{prefix}WIDTH": extent})
        (self.fix if is_static or self.lanes == 1 else self.give)(**{f"{prefix}TAIL": extent % self.lanes})

    def output(self, output: Output, *, vectors: bool = True) -> None:
        """Defines STORE(result, index, ...), which applies the output's expression and stores."""
        self.tensor("y", output.view, written=True)
        self._context["store"] = self._epilogue(output, "t", vectors and self.lanes > 1)

    def inner_output(self, output: Output) -> None:
        """Defines FINISH_INNER(variable, index, ...) for the first of two layers in one kernel. It stores nothing."""
        self._context["inner"] = self._epilogue(output, "u", vectors=True)

    def _epilogue(self, output: Output, prefix: str, vectors: bool) -> _Epilogue:
        assert output.suits_vectors or not vectors
        wide = output.varying_parts() if vectors else set()
        names: dict[Expression, str] = {RESULT: "result"}

        def widened(part: Expression) -> str:
            return names[part] if part in wide or part.dtype.kind != "f" else f"((vec)({names[part]}))"

        lines: list[_Line] = []
        for part in walk(output.expression):
            if part is RESULT:
                continue
            names[part] = name = f"{prefix}{len(lines)}"
            kind = "vec" if part in wide else VALUE_TYPES[part.dtype.name]
            if isinstance(part, View):
                self.tensor(f"{name}_operand", part)
                lines.append(_Line(kind, name, "0", f"{name}_operand"))
            elif isinstance(part, Lookup):
                base, offset = (names[each] for each in part.arguments)
                lines.append(_Line(kind, name, offset, f"{base}_operand"))
            elif isinstance(part, Argument):
                self.give(**{f"{name}_argument": part.value})
                lines.append(_Line(kind, name, f"{name}_argument"))
            else:
                arguments = (widened(each) if part in wide else names[each] for each in part.arguments)
                lines.append(_Line(kind, name, part.code.format(*arguments)))
        result_type = "vec" if vectors else self._fixed.get("RESULT_TYPE", "float")
        stored = f"(vec)({names[output.expression]})" if vectors else names[output.expression]
        return _Epilogue(output.view.rank, vectors, str(result_type), tuple(lines), stored)

    def launch(self, *global_size: int, **context: Any) -> Launch:
        parameters = tuple(
            (name, value.dtype.name if isinstance(value, View) else None, name in self._written)
            for name, value in self._passed.items()
        )
        on_cpu = self._target.family == "cpu"
        context |= self._context | {"fixed": tuple(self._fixed.items()), "parameters": parameters}
        source = _render(self._template, lanes=self.lanes, on_cpu=on_cpu, **context)
        local_size = (1,) * len(global_size) if on_cpu else None
        return Launch(self._template, source, tuple(self._passed.values()), global_size, local_size)


@lru_cache(maxsize=4096)
def _render(template: str, **context: Any) -> str:
    parts = (_TEMPLATES.get_template(f"{name}.cl") for name in ("prelude", template))
    return "\n".join(part.render(value_types=VALUE_TYPES, **context) for part in parts)
