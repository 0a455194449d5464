"""Lays a table out within a width. Nothing is cut, and a name stays in one piece unless no line can hold it."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, chop_cells

_GAP = 2
_INDENT = "    "
_NARROWEST_TEXT = 12
_COMFORTABLE_TEXT = 20  # the titles over numbers wrap before a column of text gets narrower than this


@dataclass
class _Column:
    title: str
    is_number: bool
    width: int
    least_width: int
    widest: int  # of its cells
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + self.width

    def padded(self, text: str) -> str:
        indent = self.start
        if self.is_number:
            indent += self.width - cell_len(text)
        return " " * indent + text


def table_lines(titles: Sequence[str], rows: Sequence[Sequence[str]], width: int, rule: str) -> Iterator[str]:
    """Yields a table's lines. A title that ends in ">" marks a column of numbers. Text in the last column wraps."""
    columns = _fitted_columns(titles, rows, width)
    yield from _title_lines(columns, width)
    yield rule * min(width, columns[-1].end)
    for row in rows:
        yield from _row_lines(columns, row, width)


def named_table_lines(titles: Sequence[str], rows: Sequence[Sequence[str]], width: int, rule: str) -> Iterator[str]:
    """Yields a table's lines. Unless every row fits one line, each row's first cell stands above the others."""
    columns = _fitted_columns(titles, rows, width)
    if columns[-1].end <= width and all(column.width >= column.widest for column in columns):
        yield from table_lines(titles, rows, width, rule)
        return
    inner = width - len(_INDENT)
    columns = _fitted_columns(titles[1:], [row[1:] for row in rows], inner)
    yield titles[0]
    yield from (_INDENT + line for line in _title_lines(columns, inner))
    yield rule * min(width, len(_INDENT) + columns[-1].end)
    for name, *cells in rows:
        yield from chop_cells(name, width)
        yield from (_INDENT + line for line in _row_lines(columns, cells, inner))


def _title_lines(columns: Sequence[_Column], width: int) -> Iterator[str]:
    headings = [textwrap.wrap(column.title.strip(), column.width) for column in columns]
    for level in range(-max(map(len, headings)), 0):
        words = [heading[level] if -level <= len(heading) else "" for heading in headings]
        yield from _row_lines(columns, words, width)


def _fitted_columns(titles: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[_Column]:
    columns = []
    for position, marked in enumerate(titles):
        title = marked.removesuffix(">")
        is_number = marked.endswith(">")
        widest = min(width, max((cell_len(row[position]) for row in rows if position < len(row)), default=0))
        least = max(*map(len, title.split()), widest if is_number else min(widest, _NARROWEST_TEXT))
        columns.append(_Column(title, is_number, max(widest, len(title)), least, widest))
    for _ in range(sum(column.width + _GAP for column in columns) - _GAP - width):
        if shrinkable := [column for column in columns if column.width > column.least_width]:
            max(shrinkable, key=lambda column: _COMFORTABLE_TEXT if column.is_number else column.width).width -= 1
    for position, column in enumerate(columns):
        column.start = sum(before.width + _GAP for before in columns[:position])
    return columns


def _row_lines(columns: Sequence[_Column], cells: Sequence[str], width: int) -> Iterator[str]:
    """Yields a row's lines. A cell that overruns its column stays whole, and the row continues below it."""
    line = ""
    for column, cell in zip(columns, cells, strict=False):
        is_sentence = column is columns[-1] and not column.is_number and cell_len(cell) > column.width
        for piece in wrap_words(cell, column.width) if is_sentence else filter(None, [cell]):
            placed = column.padded(piece)
            if cell_len(placed) > width:
                placed = " " * (width - cell_len(piece)) + piece
            indent = len(placed) - len(piece)
            if line and cell_len(line) + _GAP > indent:
                yield from chop_cells(line, width)
                line = ""
            line += placed[cell_len(line) :]
    yield from chop_cells(line, width)


def wrap_words(text: str, width: int, indent: str = "") -> list[str]:
    """Breaks text into lines, only at spaces. Unlike textwrap, it counts a wide character as two columns."""
    return fill_lines(text.split(" "), width, indent)


def fill_lines(words: Sequence[str], width: int, indent: str) -> list[str]:
    lines = [words[0]]
    for word in words[1:]:
        if lines[-1].strip() and cell_len(f"{lines[-1]} {word}") > width:
            lines.append(indent + word if cell_len(indent + word) <= width else word)
        else:
            lines[-1] += f" {word}"
    return lines
