"""Printing. Whatever comes from a model or a user is plain text, never markup or control codes."""

import json
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import chop_cells
from rich.console import Console

from netconv.cli.tables import table_lines, wrap_words

_MOST_COLUMNS = 100
_FEWEST_COLUMNS = 40


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "") -> None:
    print(_plain(text))


def notice(text: str) -> None:
    print(_plain(text), file=sys.stderr)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def _width() -> int:
    available = shutil.get_terminal_size().columns if sys.stdout.isatty() else _MOST_COLUMNS
    return max(_FEWEST_COLUMNS, min(available, _MOST_COLUMNS))


def say_wrapped(text: str, indent: str = "  ") -> None:
    """For the sentences around a table. A command or a path to copy goes through `say`."""
    for line in wrap_words(_plain(text), _width(), indent):
        print(*chop_cells(line, _width()), sep="\n")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose title ends in ">" is aligned right."""
    cells = [["" if cell is None else _plain(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    rule = "-" if Console().options.ascii_only else "─"
    print(*table_lines(columns, cells, _width(), rule), sep="\n")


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
