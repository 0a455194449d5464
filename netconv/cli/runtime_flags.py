"""The flags of run, validate, bench, tune and report, made from the fields of `RuntimeOptions`."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from inspect import Parameter
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from netconv.base.errors import NetconvError
from netconv.cli.common import parse_sizes
from netconv.cli.flag_groups import FlagGroup
from netconv.display.progress import compiling
from netconv.runtime.options import FLAGGED, Flag, RuntimeOptions


def _parameter(name: str, kind: Any, flag: Flag) -> Parameter:
    """Makes a field's flag: a bool is a switch, a collection is repeatable, and a Literal is a choice."""
    default = getattr(RuntimeOptions, name, None)
    members = (kind, *get_args(kind))
    if kind is bool:
        default = False  # whether the switch is given, whatever the field's own default is
    elif any(get_origin(member) in (Mapping, Sequence) for member in members):
        kind, default = list[str] | None, None
    elif literal := next((member for member in members if get_origin(member) is Literal), None):
        choices: Any = StrEnum(name, {choice: choice for choice in get_args(literal)})  # type: ignore[misc]
        kind, default = choices | None, default and choices(default)
    elif str in members:
        kind = str | None
    option = typer.Option(flag.name, help=flag.help, metavar=flag.metavar)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _parse(name: str, given: Any) -> Any:
    """Turns what was given on the command line into the field's value."""
    kind, flag = FLAGGED[name]
    if kind is bool:  # a switch gives the opposite of the default, so --no-tuning clears `use_tuning`
        default = getattr(RuntimeOptions, name)
        return not default if given else default
    if kind == Mapping[str, tuple[int, ...]]:
        return parse_sizes(given, flag.name, flag.example)
    words = [list(get_args(member)) for member in get_args(kind) if get_origin(member) is Literal]
    if given in words:  # a repeatable flag's single word, as in --state auto
        return given[0]
    if Mapping[str, str] in (kind, *get_args(kind)):
        return dict(_layer_and_choice(entry, flag) for entry in given)
    return given.value if isinstance(given, StrEnum) else given


def _layer_and_choice(entry: str, flag: Flag) -> tuple[str, str]:
    layer, _, choice = entry.rpartition("=")
    if not layer or not choice:
        raise NetconvError(f"{flag.name} takes {flag.metavar}, such as {flag.example}, not {entry!r}.")
    return layer, choice


def _runtime(**flags: Any) -> RuntimeOptions:
    parsed = {name: _parse(name, given) for name, given in flags.items() if given is not None}
    return RuntimeOptions(**parsed, progress=compiling)


RuntimeFlags = Annotated[
    RuntimeOptions, FlagGroup([_parameter(name, *marks) for name, marks in FLAGGED.items()], _runtime)
]
# For the commands that take no other flag of the group.
Device = Annotated[str | None, typer.Option(help=FLAGGED["device"][1].help)]
