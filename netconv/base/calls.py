"""Checks the calls of public functions, so that a wrong one is a NetconvError that says what was expected."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Set
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from netconv.base.errors import NetconvError, suggestion

if TYPE_CHECKING:  # it loads slowly, and a call without typed arguments does not need it
    from pydantic import TypeAdapter, ValidationError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# What was expected, by the type of pydantic's error or by the class that it names.
_EXPECTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "True or False",
    "dict_type": "a dict",
    "callable_type": "a function",
    "sequence_str": "a list",
    "Sequence": "a list",
    "Mapping": "a dict",
    "PathLike": "a path",
    "Model": "a netconv.Model",
}


def checked_call(**types: Any) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Makes a decorator that has pydantic check each argument against its annotation, or against its entry in `types`.

    The function gets the caller's own objects, never converted or copied. An argument of type `Any` is not looked at.
    Nothing runs after the function has returned, so Ctrl-C cannot lose a result here.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        title = function.__qualname__.removesuffix(".__init__")
        signature = inspect.signature(function)
        parameters = signature.parameters.values()
        positional = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        annotations = {each.name: each.annotation for each in parameters} | types
        typed = {name: kind for name, kind in annotations.items() if kind not in (Any, inspect.Parameter.empty)}

        @functools.wraps(function)
        def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            if typed:
                for name, value in itertools.chain(zip(positional, arguments, strict=False), keywords.items()):
                    if name in typed:
                        _check_type(f"{title}: {name}", value, typed[name])
            try:
                return function(*arguments, **keywords)
            except TypeError:
                _check_binding(title, signature, arguments, keywords)
                raise

        return call

    return decorate


@functools.cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import ConfigDict, InstanceOf, TypeAdapter

    if dataclasses.is_dataclass(kind):  # pydantic would check each of its fields
        return TypeAdapter(InstanceOf[kind])
    return TypeAdapter(kind, config=ConfigDict(strict=True, arbitrary_types_allowed=True))


def _check_type(subject: str, value: Any, kind: Any) -> None:
    from pydantic import ValidationError

    try:
        _adapter(kind).validate_python(value)
    except ValidationError:
        plain = _with_builtin_types(value)
        try:
            _adapter(kind).validate_python(plain)
        except ValidationError as error:
            raise NetconvError(f"{subject} {_complaint(error, plain)}.") from None


def _with_builtin_types(value: Any) -> Any:
    """Replaces sets and NumPy's values, which serve as lists and numbers although strict mode refuses them."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _with_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        return [_with_builtin_types(item) for item in value]
    return value


def _complaint(error: "ValidationError", value: Any) -> str:
    """Says what is wrong with the value or, if it is the right kind of container, with its first wrong item."""
    failures = error.errors()
    wrong = next((each["input"] for each in failures if each["input"] is not value), value)
    expected = []
    for failure in failures:
        if failure["input"] is wrong:
            context = failure.get("ctx", {})
            name = context.get("class", failure["type"])
            expected.append(_EXPECTED.get(name, failure["msg"].removeprefix("Input should be ")))
    wanted = " or ".join(dict.fromkeys(expected))
    found = repr(wrong) if isinstance(wrong, str | int | float | None) else f"this {type(wrong).__name__}"
    return f"must be {wanted}, and not {found}" if wrong is value else f"holds {found} where it must hold {wanted}"


def _check_binding(
    title: str, signature: inspect.Signature, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> None:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        known = [
            "further keywords" if each.kind == each.VAR_KEYWORD else name
            for name, each in signature.parameters.items()
            if name != "self"
        ]
        hint = "".join(suggestion(name, known) for name in keywords if name not in known)
        raise NetconvError(f"{title}: {error}.{hint} It takes {', '.join(known) or 'no arguments'}.") from None
