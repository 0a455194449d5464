"""`netconv bench`."""

from collections.abc import Sequence
from dataclasses import replace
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


class FeedChoice(StrEnum):
    resident = "resident"
    host = "host"
    files = "files"


def bench(
    paths: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="Converted .json files, .plan or .onnx files.")
    ],
    *,
    batch: Annotated[list[str] | None, typer.Option(metavar="1,8", help="One or more batch sizes.")] = None,
    warmup: Annotated[int, typer.Option(min=0, help="Runs before the timed ones.")] = 5,
    iters: Annotated[int, typer.Option(min=1, help="Timed runs.")] = 20,
    feed: Annotated[
        FeedChoice, typer.Option(help="Data on the device, copied from the host, or read from --input FOLDER.")
    ] = FeedChoice.host,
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
    inputs: UnbatchedInputFlags,
    training: TrainingFlags,
    runtime: RuntimeFlags,
    csv: Annotated[Path | None, typer.Option(metavar="F.csv", help="Write the layers' times to this file.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="F.json", help="Write a Chrome trace of three runs.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the comparison as a Markdown table.")] = False,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Time models, alone or beside other engines."""
    from netconv.api.benching import run_benchmark
    from netconv.api.requests import ONE_SERIES, BenchRequest, torch_model, words_in
    from netconv.cli.writing import guard_outputs, refuse_model_suffix
    from netconv.workflows.benchmark.exports import write_csv
    from netconv.workflows.benchmark.workflow import BenchOptions

    sizes = _batch_sizes(words_in(batch or ()))
    is_series = sweep is not None or decode is not None
    if len(torch or paths) != len(paths) or ((onnx or weights) and len(paths) > 1):
        raise NetconvError("Give --torch once for each model. --onnx and --weights go with a single model.")
    if markdown and as_json:
        raise NetconvError("Give --markdown or --json, not both.")
    if len(paths) * len(sizes) > 1 and (is_series or csv or trace):
        raise NetconvError(ONE_SERIES if is_series else "--csv and --trace go with a single model and batch.")
    guard_outputs([csv, trace], force=force, models=[*paths, onnx], inputs=inputs.files, torch=torch, others=[weights])
    refuse_model_suffix(csv, "--csv")
    refuse_model_suffix(trace, "--trace")
    options = BenchOptions(warmup, iters, feed.value, words_in(vs or ()), per_layer or csv is not None, trace)
    reports = []
    for path, module in zip_longest(paths, torch or ()):
        for size in sizes:
            request = BenchRequest(
                inputs=replace(inputs, batch=size),
                runtime=runtime,
                training=training,
                torch=torch_model(module, weights),
                onnx=onnx,
                options=options,
                sweep=sweep,
                decode=decode,
            )
            reports.append(run_benchmark(path, request).as_json())
    if csv:
        write_csv(csv, reports[0]["layers"])
    if as_json:
        print_json(reports[0] if len(reports) == 1 else comparison(reports))
        return
    if per_layer:
        for report in reports:
            show(layer_blocks(report, in_full=markdown), markdown=markdown)
    if is_series or (len(reports) == 1 and not markdown):
        show(summary_blocks(reports[0]), markdown=markdown)
    else:
        show([Table(*comparison_table(comparison(reports)))], markdown=markdown)


def _batch_sizes(words: list[str]) -> Sequence[int | None]:
    """Parses --batch. None stands for the model's own batch size."""
    if not all(word.isdecimal() and int(word) for word in words):
        raise NetconvError(f"--batch takes positive numbers such as 1,8, not {','.join(words)!r}.")
    return [int(word) for word in words] if words else [None]
