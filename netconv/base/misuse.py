"""Turns a wrong call of a public function into a NetconvError that says what was expected."""

import functools
import inspect
import numbers
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from netconv.base.errors import NetconvError, suggestion

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NAMES = {"str": "text", "int": "a whole number", "float": "a number", "bool": "True or False", "NoneType": "None"}
_NAMES |= {"PathLike": "a path", "Callable": "a function", "Model": "a netconv.Model", "ModelProto": "a ModelProto"}


def explaining_misuse(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """It looks at the arguments only after a failure, so it costs nothing, and whatever works stays allowed."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if problem := _misuse(function, arguments, keywords):
                raise NetconvError(f"{function.__qualname__.removesuffix('.__init__')}: {problem}") from error
            raise

    return call


def _misuse(function: Callable[..., object], arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> str | None:
    signature = inspect.signature(function)
    known = [name for name, each in signature.parameters.items() if name != "self" and each.kind != each.VAR_KEYWORD]
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        hint = "".join(suggestion(name, known) for name in keywords if name not in known)
        further = ", and further keywords" * (len(known) < len(signature.parameters.keys() - {"self"}))
        return f"{error}.{hint} It takes {', '.join(known) or 'no arguments'}{further}."
    for name, hint in get_type_hints(function).items():
        if name in given and name in known and not _fits(given[name], hint):
            return f"{name} must be {_described(hint)}, and not this {type(given[name]).__name__}."
    return None


def _fits(value: Any, hint: Any) -> bool:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is Literal:
        return isinstance(value, str) and value in parts
    if kind is Any or not isinstance(value, {int: numbers.Integral, float: numbers.Real}.get(kind, kind)):
        return kind is Any
    if issubclass(kind, Mapping) and parts:
        return all(_fits(key, parts[0]) and _fits(item, parts[1]) for key, item in value.items())
    return not (issubclass(kind, Collection) and len(parts) == 1) or all(_fits(item, parts[0]) for item in value)


def _described(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, types.UnionType, Literal):
        return " or ".join(map(repr if kind is Literal else _described, parts))
    if issubclass(kind, Mapping) and parts:
        return f"a dict whose values are each {_described(parts[1])}"
    if issubclass(kind, Collection) and len(parts) == 1:
        return f"a list whose items are each {_described(parts[0])}"
    return _NAMES.get(kind.__name__, f"a {kind.__name__}")
