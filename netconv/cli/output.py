"""Prints a command's results on stdout, and its notices on stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from netconv.display.blocks import Block, Line, Notice, Table, Wrapped


def show(blocks: Iterable[Block], *, markdown: bool = False) -> None:
    for block in blocks:
        lines = block.as_markdown() if markdown and isinstance(block, Table) else block.lines()
        print(*lines, sep="\n", file=sys.stderr if isinstance(block, Notice) else sys.stdout)


def say(text: str = "") -> None:
    show([Line(text)])


def say_wrapped(text: str, indent: str = "  ") -> None:
    show([Wrapped(text, indent)])


def notice(text: str) -> None:
    show([Notice(text)])


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    show([Table(columns, rows)])


def print_markdown(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    show([Table(columns, rows)], markdown=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))
