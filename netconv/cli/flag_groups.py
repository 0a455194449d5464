"""Lets several commands share a group of flags, which each receives as one value.

A command's parameter of the type `Annotated[Value, FlagGroup(...)]` stands for all flags of that group.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Self


@dataclass(frozen=True, eq=False)
class FlagGroup:
    parameters: Sequence[Parameter]  # as typer reads them
    build: Callable[..., object]  # takes their values by name

    @classmethod
    def of(cls, build: Callable[..., object], *, without: Sequence[str] = ()) -> Self:
        """Makes a group whose flags are the parameters of `build`. Those in `without` keep their defaults."""
        parameters = inspect.signature(build).parameters
        return cls([parameter for name, parameter in parameters.items() if name not in without], build)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command for typer, with each group's parameter replaced by the flags of that group."""
    groups: dict[str, FlagGroup] = {}
    flags: list[Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        marks = getattr(parameter.annotation, "__metadata__", ())
        if group := next((mark for mark in marks if isinstance(mark, FlagGroup)), None):
            groups[name] = group
        flags += group.parameters if group else [parameter]

    @functools.wraps(command)
    def spliced(**values: Any) -> None:
        built = {
            name: group.build(**{flag.name: values.pop(flag.name) for flag in group.parameters})
            for name, group in groups.items()
        }
        command(**values, **built)

    signature = inspect.Signature([flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags])
    spliced.__signature__ = signature  # type: ignore[attr-defined]
    spliced.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return spliced
