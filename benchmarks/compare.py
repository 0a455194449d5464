"""Measures every figure of docs/benchmarks.md, and rewrites its tables. Name sections to redo only those."""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

from benchmarks import decoders, libraries, networks, quantized, quantizing, starts, tiny, training, whole_models
from benchmarks.machine import describe_machine
from benchmarks.page import Page
from benchmarks.tables import print_summary

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
# Each prints one table. They run in this order, which has the headline's first.
SECTIONS = {
    "five": networks.five,
    "held_out": networks.held_out,
    "fitted": networks.fitted,
    "others": networks.others,
    "tiny": tiny.tiny_models,
    "sizes": networks.changing_sizes,
    "decoders": decoders.decoders,
    "whole": whole_models.whole_models,
    "rapidocr": libraries.rapidocr,
    "quantized": quantized.quantized,
    "training": training.steps,
    "starts": starts.first_results,
    "pocl": networks.on_pocl,
    "int8": quantizing.int8,
    "int4": quantizing.int4,
}
SUMMARIZED = {"five": "five classifiers", "held_out": "small, held out", "fitted": "small, fitted", "others": "others"}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"One of {', '.join(SECTIONS)}.")
    names = parser.parse_args(arguments).sections
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}. The sections are {', '.join(SECTIONS)}.")
    page = Page(PAGE)
    if problems := page.problems(["machine", "summary", *SECTIONS]):
        sys.exit("\n".join([f"{PAGE} does not match the sections in {__file__}.", *problems]))
    may_write = claim(page, is_whole_run=not names)
    failed = []
    with fresh_cache():
        for name in names or SECTIONS:
            if not (table := run_section(name)):
                failed.append(name)
            elif may_write:
                page.write(name, table)
                summarize(page)
    if failed:
        sys.exit(f"Some tables were not rewritten. To try them again, run: {parser.prog} {' '.join(failed)}")


def claim(page, is_whole_run):
    """Returns whether this run may write its tables. The page never holds figures of two machines."""
    machine, recorded = describe_machine(), page.blocks()["machine"]
    print(machine, flush=True)
    if machine == recorded:
        return True
    if recorded and not is_whole_run:
        print(f"{PAGE} is from another machine or other versions, so only a run of all sections rewrites it.\n")
        return False
    page.clear()
    page.write("machine", machine)
    return True


@contextlib.contextmanager
def fresh_cache():
    """netconv's and PoCL's, so that no earlier tuning counts."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, NETCONV_CACHE_DIR=f"{folder}/netconv", POCL_CACHE_DIR=f"{folder}/pocl"),
    ):
        yield


def run_section(name):
    """Returns its table, which is empty if it fails."""
    started = time.monotonic()
    try:
        table = table_of(SECTIONS[name])
    except Exception:
        traceback.print_exc()
        table = ""
    print(f"{name}, in {time.monotonic() - started:.0f} s:\n{table or 'FAILED'}\n", flush=True)
    return table


def summarize(page):
    """The summary is read from the page's own tables, so that it agrees with them after any run."""
    blocks = page.blocks()
    tables = {title: blocks[name] for name, title in SUMMARIZED.items()}
    page.write("summary", table_of(print_summary, tables) if all(tables.values()) else "")


def table_of(function, *arguments):
    """The table that it prints, without whatever a library prints beside it."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        function(*arguments)
    return "\n".join(line for line in printed.getvalue().splitlines() if line.startswith("|"))


if __name__ == "__main__":
    main()
