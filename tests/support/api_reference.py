"""Writes docs/api.md from the public signatures and docstrings. `make api-docs` runs it."""

import dataclasses
import inspect
import types
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Union, get_args, get_origin

import netconv
from netconv.api.optimizing import OptimizeResult
from netconv.api.results import BenchResult, CompileResult, TrainingResult, ValidationResult

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
_LINE_LENGTH = 100
_OPAQUE = (netconv.Model, netconv.NetconvError)  # their members are not public
_INTRODUCTION = """# API reference

[Python](python.md) introduces these names with examples, and describes `netconv.passes`, which is for
[adding a pass](python.md#adding-a-pass). `make api-docs` writes this page from the signatures and docstrings."""


def type_text(kind) -> str:
    """Spells a type without module names, and in the same way on every version of Python."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind in (None, types.NoneType):
        return "None"
    if kind is Ellipsis:
        return "..."
    if origin in (Union, types.UnionType):
        return " | ".join(map(type_text, parts))
    if origin is Literal:
        return f"Literal[{', '.join(map(_value_text, parts))}]"
    if origin is Callable:
        return f"Callable[[{', '.join(map(type_text, parts[0]))}], {type_text(parts[1])}]"
    if origin and origin.__module__ in ("builtins", "collections.abc"):
        return f"{origin.__name__}[{', '.join(map(type_text, parts))}]"
    if getattr(kind, "__name__", None) in ("NDArray", "ndarray"):
        return "ndarray"
    return kind if isinstance(kind, str) else kind.__name__


def _value_text(value) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    return value.__name__ if callable(value) else repr(value)


def _signature(name: str, function) -> str:
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        stars = "**" if parameter.kind == parameter.VAR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else f" = {_value_text(parameter.default)}"
        parameters.append(f"{stars}{parameter.name}: {type_text(parameter.annotation)}{default}")
    result = "" if inspect.isclass(function) else f" -> {type_text(signature.return_annotation)}"
    text = f"{name}({', '.join(parameters)}){result}"
    if len(text) > _LINE_LENGTH:
        text = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){result}"])
    return f"```\n{text}\n```"


def _docstring(name: str, item) -> str:
    assert item.__doc__, f"{name} is public, and has no docstring"
    return inspect.cleandoc(item.__doc__)


def _section(level: int, name: str, item) -> list[str]:
    blocks = [f"{'#' * level} `{name}`"]
    if isinstance(item, property):
        blocks.append(f"```\n{name}: {type_text(inspect.signature(item.fget).return_annotation)}\n```")
    elif item not in _OPAQUE:
        blocks.append(_signature(name, item))
    blocks.append(_docstring(name, item))
    if inspect.isclass(item) and item not in _OPAQUE:
        for member_name, member in inspect.getmembers(item):
            if not member_name.startswith("_"):
                blocks += _section(level + 1, f"{item.__name__}.{member_name}", member)
    return blocks


def _result_section(result: type) -> list[str]:
    fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(result) if not field.name.startswith("_"))
    return [f"### `{result.__name__}`", _docstring(result.__name__, result), f"Its fields are {fields}."]


def reference() -> str:
    blocks = [_INTRODUCTION]
    for name in sorted(netconv.__all__, key=lambda name: name[0].isupper()):  # the functions come first
        blocks += _section(2, f"netconv.{name}", getattr(netconv, name))
    blocks += ["## Results", "Each result prints as its command's tables, and `as_json()` returns the command's JSON."]
    for result in (ValidationResult, TrainingResult, BenchResult, CompileResult, OptimizeResult):
        blocks += _result_section(result)
    blocks += ["## `netconv.backend`", _docstring("netconv.backend", netconv.backend)]
    for name in netconv.backend.__all__:
        blocks += _section(3, f"backend.{name}", getattr(netconv.backend, name))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
