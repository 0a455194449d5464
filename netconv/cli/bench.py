from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from netconv.cli import common
from netconv.cli.bench_series import bench_series, parse_sweep
from netconv.cli.input_flags import UnbatchedInputFlags
from netconv.cli.output import print_json, print_markdown, print_table, say, say_wrapped
from netconv.cli.runtime_flags import RuntimeFlags
from netconv.cli.training_flags import TrainingFlags, require_train
from netconv.model.errors import NetconvError

_SLOWEST = 5
# By title: a layer's key, and its format.
_FIGURES = {
    "device ms>": ("device_ms", ".3f"),
    "host ms>": ("host_ms", ".3f"),
    "share>": ("share", ".1%"),
    "GFLOP/s>": ("gflops", ".1f"),
    "GB/s>": ("gigabytes_per_second", ".1f"),
    "of roof>": ("roof_share", ".0%"),
}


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
    from netconv.benchmark.exports import write_csv
    from netconv.benchmark.workflow import Case, Method, benchmark, comparison
    from netconv.cli.writing import guard_outputs, refuse_model_suffix
    from netconv.conversion.workflow import options_from

    require_train(training)
    engines, batches = _words(vs), _words(batch)
    if not all(size.isdecimal() and int(size) for size in batches):
        raise NetconvError(f"--batch takes positive numbers such as 1,8, not {','.join(batches)!r}.")
    if (torch and "torch" not in engines) or (onnx and not set(engines) - {"torch"}):
        raise NetconvError("--torch and --onnx name the model for a peer. Add that peer with --vs.")
    if len(torch or paths) != len(paths) or ((onnx or weights) and len(paths) > 1):
        raise NetconvError("Give --torch once for each model. --onnx and --weights go with a single model.")
    if markdown and as_json:
        raise NetconvError("Give --markdown or --json, not both.")
    sizes: list[int | None] = [*map(int, batches)]
    options = options_from(None, **training) if training else None
    cases = [
        Case(
            path,
            replace(request, batch=size),
            onnx,
            common.torch_model(torch[index] if torch else None, weights),
            options,
        )
        for index, path in enumerate(paths)
        for size in sizes or [None]
    ]
    if sweep is not None or decode:
        if len(cases) > 1 or (sweep and decode) or per_layer or csv or trace or training or feed != Feed.host:
            raise NetconvError(
                "--sweep and --decode each time one model and batch, from host arrays. They go neither together, "
                "nor with --per-layer, --csv, --trace, --train or --feed."
            )
        method, show = Method(warmup, iters, engines=engines), print_markdown if markdown else print_table
        bench_series(cases[0], method, runtime, decode or parse_sweep(sweep or ""), None if as_json else show)
        return
    if (csv or trace) and len(cases) > 1:
        raise NetconvError("--csv and --trace go with a single model and batch.")
    guard_outputs([csv, trace], force=force, models=[*paths, onnx], inputs=request.files, torch=torch, others=[weights])
    for option, written in (("--csv", csv), ("--trace", trace)):
        refuse_model_suffix(written, option)
    method = Method(warmup, iters, feed.value, engines, per_layer or csv is not None, trace)
    reports = [benchmark(case, method, runtime.open) for case in cases]
    if csv:
        write_csv(csv, reports[0]["layers"])
    if as_json:
        print_json(reports[0] if len(reports) == 1 else comparison(reports))
        return
    show = print_markdown if markdown else print_table
    for report in reports if per_layer else ():
        show(*(_full_layer_table if markdown else _layer_table)(report))
        _print_findings(report)
    if len(reports) == 1 and not markdown:
        _print_single(reports[0])
    else:
        show(*comparison_table(comparison(reports)))


def _words(lists: list[str] | None) -> list[str]:
    return ",".join(lists or ()).replace(",", " ").split()


def _kernel(row: dict[str, Any]) -> str:
    return str(row["kernel"] or (f"in {row['absorbed_by']}" if row["absorbed_by"] else ""))


def _note(row: dict[str, Any]) -> str:
    return ", ".join(flag["kind"] for flag in row["flags"]) or ("" if row["absorbed_by"] else row["reason"])


def _figures(row: dict[str, Any], titles: Sequence[str]) -> list[str]:
    shown = {title: format(row[key], form) if row[key] else "" for title, (key, form) in _FIGURES.items()}
    if row["roof_share"] > 1:  # the roof does not bound this layer, so a share of it means nothing
        shown["of roof>"] = ">100%"
    return [shown[title] for title in titles]


def _layer_table(report: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    figures = [title for title in _FIGURES if title != "host ms>"]
    rows = [
        [row["name"], row["status"], *_figures(row, figures), "; ".join(filter(None, [_kernel(row), _note(row)]))]
        for row in report["layers"]
    ]
    return ["layer", "status", *figures, "kernel"], rows


def _full_layer_table(report: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            *(row["name"], row["type"], row["status"], _kernel(row)),
            *_figures(row, list(_FIGURES)),
            *(",".join(map(str, row[key] or ())) for key in ("global_size", "local_size")),
            _note(row),
        ]
        for row in report["layers"]
    ]
    return ["layer", "type", "status", "kernel", *_FIGURES, "global", "local", "note"], rows


def _print_findings(report: dict[str, Any]) -> None:
    ranked = sorted((row for row in report["layers"] if row["rank"]), key=lambda row: row["rank"])
    roofs = report["roofs"]
    doubt = ", but too noisy to trust" * roofs["noisy"]
    say(f"Measured roofs: {roofs['gflops']:,.0f} GFLOP/s and {roofs['gigabytes_per_second']:,.1f} GB/s{doubt}.")
    say("The slowest layers, and those that are flagged:")
    for row in ranked:
        if row["rank"] <= _SLOWEST or row["flags"]:
            flags = "".join(f" [{flag['kind']}: {flag['reason']}]" for flag in row["flags"])
            say_wrapped(f"{row['rank']:4}. {row['name']}: {row['share']:.1%} in {row['kernel']}{flags}", " " * 6)
    say()


def comparison_table(compared: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Percentages are netconv's speed, where the peer's is 100."""
    from netconv.benchmark.workflow import speedups

    reports, means = compared["results"], compared["mean_speedups"]
    engines = ["netconv", *(peer["engine"] for peer in reports[0]["peers"])]
    rows = [
        [
            Path(report["model"]).stem + " (tuned)" * report["tuned"],
            str(report["batch"]),
            *(f"{timed['median_ms']:.2f}" for timed in (report, *report["peers"])),
            *(f"{speedup:.0%}" for speedup in speedups(report).values()),
        ]
        for report in reports
    ]
    if means and len(rows) > 1:
        rows.append(["geometric mean", "", *[""] * len(engines), *(f"{mean:.0%}" for mean in means.values())])
    return ["model", "batch>", *(f"{engine} ms>" for engine in engines), *(f"vs {engine}>" for engine in means)], rows


def _print_single(report: dict[str, Any]) -> None:
    say_wrapped(
        f"{report['device']}, {report['precision']}, {'tuned, ' * report['tuned']}batch {report['batch']}, "
        f"feed {report['feed']}, {report['iters']} runs after {report['warmup']} warm-up runs:"
    )
    print_table(
        [
            "engine",
            "median ms>",
            "spread ms>",
            "min ms>",
            "max ms>",
            "items/s>",
            *["netconv's speed>"] * bool(report["peers"]),
        ],
        (
            [
                row["engine"],
                *(f"{row[key]:.3f}" for key in ("median_ms", "spread_ms", "min_ms", "max_ms")),
                f"{row['items_per_second']:,.1f}",
                *([f"{row['speedup']:.0%}"] if "speedup" in row else []),
            ]
            for row in [report | {"engine": "netconv"}, *report["peers"]]
        ),
    )
    if phases := report.get("phases_ms"):
        say_wrapped(f"Milliseconds in kernels: {', '.join(f'{phase} {ms:.3f}' for phase, ms in phases.items())}.")
    stages = ", ".join(f"{stage} {ms:.3f}" for stage, ms in report["stages_ms"].items() if ms)
    say_wrapped(f"Milliseconds by stage: {stages}. The bottleneck is {report['bottleneck']}.")
