"""Tables of speeds, whose first column names a case and whose last is netconv's speed beside the peers."""

import statistics
import sys

from netconv.cli.output import print_markdown

FOOTER = "geometric mean (worst)"


def times(*measurements):
    return [f"{each.ms:.2f}" if each.ms < 100 else f"{each.ms:.0f}" for each in measurements]


def with_progress(rows):
    """Shows each row as it is measured, so that a long section loses none if it fails."""
    for row in rows:
        print(*(f"{cell:.3g}" if isinstance(cell, float) else cell for cell in row), file=sys.stderr, flush=True)
        yield row


def print_speeds(columns, rows, footer=True):
    """Each row ends with its speed as a number, which `columns` leaves out."""
    rows = list(rows)
    cells = [[*row[:-1], f"{row[-1]:.0%}"] for row in rows]
    if footer:
        speeds = [row[-1] for row in rows]
        cells.append([FOOTER, *[""] * len(columns[1:]), f"{statistics.geometric_mean(speeds):.0%} ({min(speeds):.0%})"])
    print_markdown([*columns, "speed>"], cells)


def read_speeds(table):
    """The pairs of a speed and its case's name, from what `print_speeds` printed."""
    rows = (line.strip("| ").split(" | ") for line in table.splitlines()[2:])
    return [(float(row[-1].removesuffix("%")) / 100, row[0]) for row in rows if row[0] != FOOTER]


def print_summary(tables):
    """The mean and the worst case of each of the tables, which are given by title, and of all together."""
    groups = {title: read_speeds(table) for title, table in tables.items()}
    groups["all of these"] = [case for cases in groups.values() for case in cases]
    rows = []
    for title, cases in groups.items():
        mean = statistics.geometric_mean(speed for speed, _ in cases)
        worst, name = min(cases)
        rows.append([title, len(cases), f"{mean:.0%}", f"{worst:.0%}", name])
    print_markdown(["networks", "cases>", "geometric mean>", "worst>", "which is"], rows)
