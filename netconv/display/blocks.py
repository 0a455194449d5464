"""The parts of a printed result. Whatever comes from a model or a user is plain text, never markup or control codes."""

import html
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console

from netconv.display.tables import fill_lines, named_table_lines, table_lines, wrap_words

MAX_COLUMNS = 100
_MIN_COLUMNS = 40


def plain(text: str) -> str:
    """Escapes control codes and other characters that do not print."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def usable_width(most: int) -> int:
    available = shutil.get_terminal_size().columns if sys.stdout.isatty() else most
    return max(_MIN_COLUMNS, min(available, most))


class Line:
    """Text that is never wrapped, so that a command or a path in it can be copied."""

    def __init__(self, text: str = "") -> None:
        self.text = plain(text)

    def lines(self) -> Iterable[str]:
        return [self.text]

    def as_html(self) -> str:
        return f'<div style="white-space: pre-wrap">{html.escape(self.text)}</div>'


class Notice(Line):
    """A line that a command prints on stderr."""


class Wrapped(Line):
    """Text that is wrapped to the terminal's width, such as the sentences around a table."""

    def __init__(self, text: str, indent: str = "  ", *, width: int = MAX_COLUMNS) -> None:
        super().__init__(text)
        self._indent = indent
        self._most_columns = width

    def lines(self) -> Iterable[str]:
        width = usable_width(self._most_columns)
        return [piece for line in wrap_words(self.text, width, self._indent) for piece in chop_cells(line, width)]


class Listing(Wrapped):
    """A title and its items. A line ends inside an item only if none can hold it."""

    def __init__(self, title: str, items: Sequence[str], *, width: int = MAX_COLUMNS) -> None:
        self._words = [plain(word) for word in (f"{title}:", *(f"{item}," for item in items[:-1]), *items[-1:])]
        super().__init__(" ".join(self._words), width=width)

    def lines(self) -> Iterable[str]:
        width = usable_width(self._most_columns)
        room = width - len(self._indent)
        words = [word for item in self._words for word in (item.split(" ") if cell_len(item) > room else [item])]
        return [piece for line in fill_lines(words, width, self._indent) for piece in chop_cells(line, width)]


class Table:
    """A table that fits the terminal's width. A column whose title ends in ">" is aligned right."""

    _layout = staticmethod(table_lines)

    def __init__(self, columns: Sequence[str], rows: Iterable[Sequence[object]], *, width: int = MAX_COLUMNS) -> None:
        self._columns, self._rows = columns, list(rows)
        self._most_columns = width

    def _cells(self) -> list[list[str]]:
        return [["" if cell is None else plain(str(cell)).replace("\n", "\\n") for cell in row] for row in self._rows]

    def lines(self) -> Iterable[str]:
        rule = "-" if Console().options.ascii_only else "─"
        return self._layout(self._columns, self._cells(), usable_width(self._most_columns), rule)

    def as_markdown(self) -> Iterator[str]:
        def line(cells: Iterable[object]) -> str:
            escaped = (re.sub(r"[\\|<>\[\]*`&]|\b_|_\b", r"\\\g<0>", str(cell)).replace("\n", " ") for cell in cells)
            return plain(f"| {' | '.join(escaped)} |")

        yield line(title.removesuffix(">") for title in self._columns)
        yield "|" + "".join("---:|" if title.endswith(">") else "---|" for title in self._columns)
        yield from map(line, self._rows)
        yield ""

    def as_html(self) -> str:
        def row(tag: str, cells: Iterable[str]) -> str:
            sides = ("right" if title.endswith(">") else "left" for title in self._columns)
            parts = zip(sides, map(html.escape, cells), strict=False)
            return (
                "<tr>" + "".join(f'<{tag} style="text-align: {side}">{text}</{tag}>' for side, text in parts) + "</tr>"
            )

        titles = row("th", (title.removesuffix(">") for title in self._columns))
        return f"<table>{titles}{''.join(row('td', cells) for cells in self._cells())}</table>"


class NamedTable(Table):
    """A table whose first column holds names. If they leave the others no room, each gets a line of its own."""

    _layout = staticmethod(named_table_lines)


Block = Line | Table
Blocks = Iterator[Block]


class Printable:
    """A result that prints as its command does, and as tables in a notebook."""

    def _blocks(self) -> Blocks:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(line for block in self._blocks() for line in block.lines())

    def _repr_html_(self) -> str:
        return "\n".join(block.as_html() for block in self._blocks())
