"""What `bench` prints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from netconv.display.blocks import Blocks, Line, Table, Wrapped
from netconv.workflows.benchmark.comparison import speedups

_SLOWEST = 5
# For each column's title: the key in a layer's row, and its format.
_FIGURES = {
    "device ms>": ("device_ms", ".3f"),
    "host ms>": ("host_ms", ".3f"),
    "share>": ("share", ".1%"),
    "GFLOP/s>": ("gflops", ".1f"),
    "GB/s>": ("gigabytes_per_second", ".1f"),
    "of peak>": ("roof_share", ".0%"),
}


def benchmark_blocks(report: dict[str, Any]) -> Blocks:
    if "layers" in report:
        yield from layer_blocks(report)
    yield from summary_blocks(report)


def summary_blocks(report: dict[str, Any]) -> Blocks:
    if "sweep" in report:
        return _sweep(report)
    if "decode" in report:
        return _decoding(report)
    return _single(report)


def layer_blocks(report: dict[str, Any], *, in_full: bool = False) -> Blocks:
    columns, rows = _full_layer_table(report) if in_full else _layer_table(report)
    yield Table(columns, rows)
    yield from _findings(report)


def _kernel(row: dict[str, Any]) -> str:
    return str(row["kernel"] or (f"in {row['absorbed_by']}" if row["absorbed_by"] else ""))


def _note(row: dict[str, Any]) -> str:
    return ", ".join(flag["kind"] for flag in row["flags"]) or ("" if row["absorbed_by"] else row["reason"])


def _figures(row: dict[str, Any], titles: Sequence[str]) -> list[str]:
    shown = {title: format(row[key], form) if row[key] else "" for title, (key, form) in _FIGURES.items()}
    if row["roof_share"] > 1:  # the peak does not bound this layer, so a share of it means nothing
        shown["of peak>"] = ">100%"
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


def _findings(report: dict[str, Any]) -> Blocks:
    ranked = sorted((row for row in report["layers"] if row["rank"]), key=lambda row: row["rank"])
    if peaks := report["roofs"]:
        doubt = ", but too noisy to trust" if peaks["noisy"] else ""
        rates = f"{peaks['gflops']:,.0f} GFLOP/s and {peaks['gigabytes_per_second']:,.1f} GB/s"
        yield Line(f"Measured peaks: {rates}{doubt}.")
    yield Line("The slowest layers, and those that are flagged:")
    for row in ranked:
        if row["rank"] <= _SLOWEST or row["flags"]:
            flags = "".join(f" [{flag['kind']}: {flag['reason']}]" for flag in row["flags"])
            yield Wrapped(f"{row['rank']:4}. {row['name']}: {row['share']:.1%} in {row['kernel']}{flags}", " " * 6)
    yield Line()


def comparison_table(compared: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Returns the columns and rows that compare several benchmarks. A percentage is netconv's speed over a peer's."""
    reports, means = compared["results"], compared["mean_speedups"]
    engines = ["netconv", *(peer["engine"] for peer in reports[0]["peers"])]
    rows = [
        [
            Path(report["model"]).stem + (" (tuned)" if report["tuned"] else ""),
            str(report["batch"]),
            *(f"{timed['median_ms']:.2f}" for timed in (report, *report["peers"])),
            *(f"{speedup:.0%}" for speedup in speedups(report).values()),
        ]
        for report in reports
    ]
    if means and len(rows) > 1:
        rows.append(["geometric mean", "", *[""] * len(engines), *(f"{mean:.0%}" for mean in means.values())])
    return ["model", "batch>", *(f"{engine} ms>" for engine in engines), *(f"vs {engine}>" for engine in means)], rows


def _single(report: dict[str, Any]) -> Blocks:
    tuned = "tuned, " if report["tuned"] else ""
    yield Wrapped(
        f"{report['device']}, {report['precision']}, {tuned}batch {report['batch']}, "
        f"feed {report['feed']}, {report['iters']} runs after {report['warmup']} warm-up runs:"
    )
    yield Table(
        ["engine", "median ms>", "spread ms>", "min ms>", "max ms>", "items/s>", *_speed_column(report)],
        (
            [
                row["engine"],
                *(f"{row[key]:.3f}" for key in ("median_ms", "spread_ms", "min_ms", "max_ms")),
                f"{row['items_per_second']:,.1f}",
                *_speed(row),
            ]
            for row in [report | {"engine": "netconv"}, *report["peers"]]
        ),
    )
    if phases := report.get("phases_ms"):
        yield Wrapped(f"Milliseconds in kernels: {', '.join(f'{phase} {ms:.3f}' for phase, ms in phases.items())}.")
    stages = ", ".join(f"{stage} {ms:.3f}" for stage, ms in report["stages_ms"].items() if ms)
    yield Wrapped(f"Milliseconds of a run: {stages}. The bottleneck is {report['bottleneck']}.")


def _sweep(report: dict[str, Any]) -> Blocks:
    sweep = report["sweep"]
    yield Wrapped(
        f"{report['device']}, {report['precision']}, {report['iters']} runs with {sweep['dimension']} drawn from "
        f"{sweep['least']} to {sweep['most']}, after {report['warmup']} other draws:"
    )
    yield Table(
        ["engine", "total ms>", "median ms>", "max ms>", *_speed_column(report)],
        [
            [row["engine"], *(f"{row[key]:.2f}" for key in ("total_ms", "median_ms", "max_ms")), *_speed(row)]
            for row in [report | {"engine": "netconv"}, *report["peers"]]
        ],
    )


def _decoding(report: dict[str, Any]) -> Blocks:
    yield Wrapped(f"{report['device']}, {report['precision']}, {report['decode']} steps after the first run:")
    ours = [report | {"engine": "netconv"}]
    if "as_arrays" in report:
        ours.append(report["as_arrays"] | {"engine": "netconv, state as arrays"})
    yield Table(
        ["engine", "first run ms>", "step ms>", "steps/s>", *_speed_column(report)],
        [
            [
                row["engine"],
                *(f"{row[key]:.2f}" for key in ("prompt_ms", "median_ms", "steps_per_second")),
                *_speed(row),
            ]
            for row in [*ours, *report["peers"]]
        ],
    )
    if "roof_share" in report:
        yield Wrapped(
            f"A step moves {report['gigabytes_per_second']:.1f} GB/s, which is {report['roof_share']:.0%} of the "
            f"{report['roof_gigabytes_per_second']:.1f} GB/s that a copy reaches."
        )
    others = [row["engine"] for row in [*ours[1:], *report["peers"]] if not row["same_tokens"]]
    if report["tokens"] and (ours[1:] or report["peers"]):
        yield Wrapped(f"The tokens differ with: {'; '.join(others)}." if others else "All chose the same tokens.")


def _speed_column(report: dict[str, Any]) -> list[str]:
    return ["netconv's speed>"] if report["peers"] else []


def _speed(row: dict[str, Any]) -> list[str]:
    """Returns the cell of that column, which only a peer's row has."""
    return [f"{row['speedup']:.0%}"] if "speedup" in row else []
