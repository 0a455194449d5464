"""What `convert` prints."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rich import filesize

from netconv.display.blocks import Block, Blocks, Line, Table
from netconv.display.models import size_on_disk
from netconv.display.screen import Figures, breakdown_tables, lines_left, listing, sentence
from netconv.ir.graph import Model
from netconv.passes.registry import all_passes
from netconv.workflows.conversion.summary import ConversionSummary, PassSummary
from netconv.workflows.conversion.totals import by_module, by_operator, converted_parts, source_parts

_FIGURES: Figures = {
    "before": lambda totals: f"{totals.source_layers:,}",
    "after": lambda totals: f"{totals.layers:,}",
    "weights": lambda totals: filesize.decimal(totals.weight_bytes) if totals.weight_bytes else "",
}


def conversion_blocks(
    model: Model, summary: ConversionSummary, files: Sequence[Path], *, keeps_groups: bool, in_full: bool
) -> Blocks:
    """`files` are those that have been written."""
    written, read = size_on_disk(files), size_on_disk(model.read_from)
    sizes = f" Size: {read} before, {written} after." if read and written else f" Size: {written}." if written else ""
    head: list[Block] = [
        Line(f"Wrote {' and '.join(map(str, files))}."),
        sentence(f"Layers: {summary['layers_before']} before, {summary['layers_after']} after.{sizes}"),
        *_pass_sentences(summary["passes"]),
    ]
    foot = sentence("--full lists all passes, and `netconv inspect --layer NAME` gives their reasons.")
    parts = [*source_parts(model), *converted_parts(model, {}, keeps_groups=keeps_groups)]
    modules, operators = ("module", partial(by_module, model, parts)), ("operator", partial(by_operator, parts))
    yield from head
    yield from breakdown_tables(modules, operators, _FIGURES, lines_left(*head, foot))
    yield from (Line(), _pass_table(summary["passes"])) if in_full else (foot,)


def _pass_sentences(passes: Sequence[PassSummary]) -> Blocks:
    """Names each pass that did or refused something, and each that is off."""
    lossy = {rule.name for rule in all_passes() if rule.is_lossy}
    counts = {
        "Applied": {each["name"]: each["applied"] for each in passes if each["name"] not in lossy},
        "Applied, changing results": {each["name"]: each["applied"] for each in passes if each["name"] in lossy},
        "Declined": {each["name"]: each["declined"] for each in passes},
        "Disabled": {each["name"]: each["disabled"] for each in passes},
    }
    for outcome, by_pass in counts.items():
        if listed := [f"{name} {count}" for name, count in by_pass.items() if count]:
            yield listing(outcome, listed)
    if off := [each["name"] for each in passes if not each["enabled"]]:
        yield listing("Off", off)


def _pass_table(passes: Sequence[PassSummary]) -> Table:
    rows = (
        [each["name"], *([each["applied"], each["declined"], each["disabled"]] if each["enabled"] else ["off"])]
        for each in passes
    )
    return Table(["pass", "applied>", "declined>", "disabled>"], rows)
