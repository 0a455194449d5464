"""The flags of run, validate, bench, tune and report, made from the fields of `RuntimeOptions`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin, get_type_hints

import typer

from netconv.base.errors import NetconvError
from netconv.cli.common import parse_sizes
from netconv.cli.flag_groups import FlagGroup
from netconv.display.progress import compiling
from netconv.runtime.options import Flag, RuntimeOptions

if TYPE_CHECKING:
    from netconv.ir.graph import Model
    from netconv.runtime.session import Session

# By field: its type, and its flag.
_FLAGGED: dict[str, tuple[Any, Flag]] = {
    name: get_args(hint)
    for name, hint in get_type_hints(RuntimeOptions, include_extras=True).items()
    if get_origin(hint) is Annotated
}


@dataclass(frozen=True)
class Runtime:
    options: RuntimeOptions

    def having(self, **changes: Any) -> "Runtime":
        return Runtime(replace(self.options, **changes))

    def keywords(self, *, quiet: bool = False) -> dict[str, Any]:
        """Those of `Session`."""
        return vars(self.options) | {"progress": iter if quiet else compiling}

    def open(self, model: "Model", *, quiet: bool = False) -> "Session":
        from netconv.runtime.session import Session

        return Session(model, **self.keywords(quiet=quiet))


def _parameter(name: str, kind: Any, flag: Flag) -> Parameter:
    """A collection is a repeatable flag, a Literal is a choice, and whatever may be text is taken as text."""
    default, members = getattr(RuntimeOptions(), name), (kind, *get_args(kind))
    if any(get_origin(member) in (Mapping, Sequence) for member in members):
        kind, default = list[str] | None, None
    elif literal := next((member for member in members if get_origin(member) is Literal), None):
        choices: Any = StrEnum(name, {choice: choice for choice in get_args(literal)})  # type: ignore[misc]
        kind, default = choices | None, default and choices(default)
    elif str in members:
        kind = str | None
    option = typer.Option(flag.name, help=flag.help, metavar=flag.metavar)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _parse(given: Any, kind: Any, flag: Flag) -> Any:
    if kind == Mapping[str, tuple[int, ...]]:
        return parse_sizes(given, flag.name, flag.example)
    if any(
        get_origin(member) is Literal and get_args(member) == tuple(given)
        for member in get_args(kind)
        if isinstance(given, list)
    ):
        return given[0]
    if Mapping[str, str] in (kind, *get_args(kind)):
        return dict(_layer_and_choice(entry, flag) for entry in given)
    return given.value if isinstance(given, StrEnum) else given


def _layer_and_choice(entry: str, flag: Flag) -> tuple[str, str]:
    layer, _, choice = entry.rpartition("=")
    if not layer or not choice:
        raise NetconvError(f"{flag.name} takes {flag.metavar}, such as {flag.example}, not {entry!r}.")
    return layer, choice


def _runtime(**flags: Any) -> Runtime:
    parsed = {name: _parse(given, *_FLAGGED[name]) for name, given in flags.items() if given is not None}
    return Runtime(RuntimeOptions(**parsed))


RuntimeFlags = Annotated[Runtime, FlagGroup([_parameter(name, *marks) for name, marks in _FLAGGED.items()], _runtime)]
# For the commands that take no other flag of the group.
Device = Annotated[str | None, typer.Option(help=_FLAGGED["device"][1].help)]
