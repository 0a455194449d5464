from enum import StrEnum
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

import typer

from netconv.base.errors import NetconvError
from netconv.cli import common
from netconv.cli.input_flags import UnbatchedInputFlags
from netconv.cli.output import print_json, show
from netconv.cli.runtime_flags import RuntimeFlags
from netconv.cli.training_flags import TrainingFlags
from netconv.display.benchmark import comparison_table, layer_blocks, summary_blocks
from netconv.display.blocks import Table
from netconv.workflows.benchmark.comparison import comparison


class Feed(StrEnum):
    resident = "resident"
    host = "host"
    files = "files"


def bench(
    paths: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Converted .json files, or .onnx files.")],
    *,
    batch: Annotated[list[str] | None, typer.Option(metavar="1,8", help="One or more batch sizes.")] = None,
    warmup: Annotated[int, typer.Option(min=0, help="Runs before the timed ones.")] = 5,
    iters: Annotated[int, typer.Option(min=1, help="Timed runs.")] = 20,
    feed: Annotated[
        Feed, typer.Option(help="Data on the device, copied from the host, or read from --input FOLDER.")
    ] = Feed.host,
    sweep: Annotated[
        str | None, typer.Option(metavar="NAME=8:128", help="Draw a new size of this dimension for each run.")
    ] = None,
    decode: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Time N steps of a decoder or a stream, with its state.")
    ] = None,
    per_layer: Annotated[
        bool, typer.Option("--per-layer", help="Also show each layer's status, kernel and time.")
    ] = False,
    vs: Annotated[
        list[str] | None, typer.Option(metavar="ENGINES", help="Also time onnxruntime, openvino or torch.")
    ] = None,
    torch: Annotated[
        list[str] | None, typer.Option(metavar="SPEC", help="For --vs torch: one for each model, as in validate.")
    ] = None,
    weights: common.Weights = None,
    onnx: common.Onnx = None,
    request: UnbatchedInputFlags,
    training: TrainingFlags,
    runtime: RuntimeFlags,
    csv: Annotated[Path | None, typer.Option(metavar="F.csv", help="Write the layers' times to this file.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="F.json", help="Write a Chrome trace of three runs.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the comparison as a Markdown table.")] = False,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Time models, alone or beside other engines."""
    from netconv.api.benching import ONE_SERIES, measure
    from netconv.api.keywords import Keywords, keywords_of
    from netconv.cli.writing import guard_outputs, refuse_model_suffix
    from netconv.workflows.benchmark.exports import write_csv
    from netconv.workflows.benchmark.workflow import Method

    batches, is_series = _words(batch), sweep is not None or decode
    if not all(size.isdecimal() and int(size) for size in batches):
        raise NetconvError(f"--batch takes positive numbers such as 1,8, not {','.join(batches)!r}.")
    if len(torch or paths) != len(paths) or ((onnx or weights) and len(paths) > 1):
        raise NetconvError("Give --torch once for each model. --onnx and --weights go with a single model.")
    if markdown and as_json:
        raise NetconvError("Give --markdown or --json, not both.")
    shared = runtime.keywords() | keywords_of(request) | training
    sizes: list[int | None] = [*map(int, batches)]
    givens = [Keywords("bench", (), shared | {"batch": size}) for size in sizes or [None]]
    if len(paths) * len(givens) > 1 and (is_series or csv or trace):
        raise NetconvError(ONE_SERIES if is_series else "--csv and --trace go with a single model and batch.")
    guard_outputs([csv, trace], force=force, models=[*paths, onnx], inputs=request.files, torch=torch, others=[weights])
    for option, written in (("--csv", csv), ("--trace", trace)):
        refuse_model_suffix(written, option)
    method = Method(warmup, iters, feed.value, _words(vs), per_layer or csv is not None, trace)
    reports = [
        measure(path, given, method, torch=module, weights=weights, onnx=onnx, sweep=sweep, decode=decode).as_json()
        for path, module in zip_longest(paths, torch or ())
        for given in givens
    ]
    if csv:
        write_csv(csv, reports[0]["layers"])
    if as_json:
        print_json(reports[0] if len(reports) == 1 else comparison(reports))
        return
    for report in reports if per_layer else ():
        show(layer_blocks(report, in_full=markdown), markdown=markdown)
    is_single = is_series or (len(reports) == 1 and not markdown)
    show(
        summary_blocks(reports[0]) if is_single else [Table(*comparison_table(comparison(reports)))], markdown=markdown
    )


def _words(lists: list[str] | None) -> list[str]:
    return ",".join(lists or ()).replace(",", " ").split()
