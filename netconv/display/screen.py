"""Lays a summary out on one screen. To fit, it leaves rows out and shortens names, which other tables never do."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from rich.cells import cell_len, chop_cells

from netconv.display.blocks import Block, Blocks, Line, Listing, Table, Wrapped, plain, usable_width
from netconv.workflows.conversion.totals import Row, Totals

COLUMNS = 80
_LINES = 23  # which leaves one of 24 for the prompt
_TABLE_LINES = 3  # a blank one, the titles and the rule
_FEWEST_ROWS = 2
_FIGURE_WIDTH = 10
_NARROWEST_LABEL = 10

Figures = Mapping[str, Callable[[Totals], str]]  # by the column's title
Breakdown = Callable[[int], Sequence[Row]]  # gives at most so many rows


def sentence(text: str) -> Wrapped:
    return Wrapped(text, width=COLUMNS)


def listing(title: str, items: Sequence[str], most_lines: int = _LINES) -> Listing:
    """Lists as many of the items as fit in these lines, and at least the first."""
    shown = list(items[:COLUMNS])
    while True:
        rest = [f"and {len(items) - len(shown):,} more"] if len(shown) < len(items) else []
        text = Listing(title, [*shown, *rest] or ["none"], width=COLUMNS)
        if len(shown) <= 1 or height([text]) <= most_lines:
            return text
        shown.pop()


def shortened(text: str, width: int) -> str:
    """Leaves out the middle, since the names in a model often differ only at their ends."""
    text = plain(text).replace("\n", "\\n")
    if cell_len(text) <= width:
        return text
    start = chop_cells(text, width // 3)[0]
    return start + "..." + chop_cells(text[::-1], width - cell_len(start) - 3)[0][::-1]


def height(blocks: Iterable[Block]) -> int:
    return sum(max(-(-cell_len(line) // COLUMNS), 1) for block in blocks for line in block.lines())


def lines_left(*blocks: Block) -> int:
    return _LINES - height(blocks)


def breakdown_tables(
    first: tuple[str, Breakdown], second: tuple[str, Breakdown], figures: Figures, lines: int
) -> Blocks:
    """Divides `lines` between two tables. Lines that one does not need go to the other, and an empty one is omitted."""
    (first_title, first_rows), (second_title, second_rows) = first, second
    rows = lines - 2 * _TABLE_LINES
    upper = first_rows(rows - len(second_rows(rows // 2))) if rows >= 2 * _FEWEST_ROWS else ()
    rows = rows - len(upper) if upper else rows + _TABLE_LINES
    lower = second_rows(rows) if upper or rows >= _FEWEST_ROWS else ()
    room = max(usable_width(COLUMNS) - len(figures) * (_FIGURE_WIDTH + 2), _NARROWEST_LABEL)
    width = max((cell_len(shortened(label, room)) for label, _ in (*upper, *lower)), default=0)
    for title, own in ((first_title, upper), (second_title, lower)):
        if own:
            # Padded titles give both tables the same columns.
            titles = [title.ljust(max(width, len(second_title))), *(f"{each:>{_FIGURE_WIDTH}}>" for each in figures)]
            cells = [
                [shortened(label, room), *(figure(totals) for figure in figures.values())] for label, totals in own
            ]
            yield Line()
            yield Table(titles, cells, width=COLUMNS)
