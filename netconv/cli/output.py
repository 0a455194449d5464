"""Printing. Whatever comes from a model or a user is plain text, never markup or control codes."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 10_000


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "") -> None:
    print(_plain(text))


def notice(text: str) -> None:
    print(_plain(text), file=sys.stderr)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, wraps: bool = True) -> None:
    """A column whose title ends in ">" is aligned right. Cells wrap on a narrow terminal, and are never cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title in columns:
        table.add_column(
            Text(title.removesuffix(">")), justify="right" if title.endswith(">") else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text("" if cell is None else _plain(str(cell))) for cell in row))
    console = Console(width=None if wraps and sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_wide_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """For so many columns that wrapping would break up every name."""
    print_table(columns, rows, wraps=False)


def print_markdown(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def line(cells: Iterable[object]) -> str:
        escaped = (re.sub(r"[\\|<>\[\]*`&]|\b_|_\b", r"\\\g<0>", str(cell)).replace("\n", " ") for cell in cells)
        return f"| {' | '.join(escaped)} |"

    say(line(title.removesuffix(">") for title in columns))
    say("|" + "".join("---:|" if title.endswith(">") else "---|" for title in columns))
    for row in rows:
        say(line(row))
    say()


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], object]]:
    """Gives a function to call with the share that is done."""
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.update(task, completed=share)


def compiling(sources: Sequence[str]) -> Iterable[str]:
    from rich.progress import track

    console = Console(stderr=True)
    return track(sources, "Compiling kernels", console=console, transient=True, disable=not console.is_terminal)
