"""`bench --sweep` and `bench --decode`, whose calls differ from each other."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from netconv.cli.output import print_json, say_wrapped
from netconv.cli.runtime_flags import Runtime
from netconv.model.errors import NetconvError

if TYPE_CHECKING:
    from netconv.benchmark.workflow import Case, Method

Show = Callable[[list[str], Sequence[list[str]]], None]


def parse_sweep(text: str) -> tuple[str, int, int]:
    match = re.fullmatch(r"(.+)=\s*(\d{1,10})\s*:\s*(\d{1,10})\s*", text)
    if not match or int(match[2]) > int(match[3]):
        raise NetconvError(f"--sweep takes a dimension and a rising range, such as length=8:128, not {text!r}.")
    return match[1], int(match[2]), int(match[3])


def bench_series(
    case: "Case", method: "Method", runtime: Runtime, series: int | tuple[str, int, int], show: Show | None
) -> None:
    """`series` is a number of steps, or a sweep. Without `show`, it prints JSON."""
    from netconv.benchmark.decoding import benchmark_decoding
    from netconv.benchmark.sweep import benchmark_sweep

    if isinstance(series, int):
        state = runtime.options.state or "auto"
        report = benchmark_decoding(case, method, lambda m, pairs: runtime.having(state=pairs).open(m), state, series)
    else:
        report = benchmark_sweep(case, method, runtime.open, *series)
    if show is None:
        print_json(report)
    else:
        (_print_decoding if isinstance(series, int) else _print_sweep)(report, show)


def _print_sweep(report: dict[str, Any], show: Show) -> None:
    sweep = report["sweep"]
    say_wrapped(
        f"{report['device']}, {report['precision']}, {report['iters']} runs with {sweep['dimension']} drawn from "
        f"{sweep['least']} to {sweep['most']}, after {report['warmup']} other draws:"
    )
    show(
        ["engine", "total ms>", "median ms>", "max ms>", *["netconv's speed>"] * bool(report["peers"])],
        [
            [row["engine"], *(f"{row[key]:.2f}" for key in ("total_ms", "median_ms", "max_ms")), *_speed(row, report)]
            for row in [report | {"engine": "netconv"}, *report["peers"]]
        ],
    )


def _print_decoding(report: dict[str, Any], show: Show) -> None:
    say_wrapped(f"{report['device']}, {report['precision']}, {report['decode']} steps after the first run:")
    ours = [report | {"engine": "netconv"}, report["as_arrays"] | {"engine": "netconv, state as arrays"}]
    show(
        ["engine", "first run ms>", "step ms>", "steps/s>", *["netconv's speed>"] * bool(report["peers"])],
        [
            [
                row["engine"],
                *(f"{row[key]:.2f}" for key in ("prompt_ms", "median_ms", "steps_per_second")),
                *_speed(row, report),
            ]
            for row in [*ours, *report["peers"]]
        ],
    )
    say_wrapped(
        f"A step moves {report['gigabytes_per_second']:.1f} GB/s, which is {report['roof_share']:.0%} of the "
        f"{report['roof_gigabytes_per_second']:.1f} GB/s that a copy reaches."
    )
    others = [row["engine"] for row in [*ours[1:], *report["peers"]] if not row["same_tokens"]]
    if report["tokens"]:
        say_wrapped(f"The tokens differ with: {'; '.join(others)}." if others else "All chose the same tokens.")


def _speed(row: dict[str, Any], report: dict[str, Any]) -> list[str]:
    return [f"{row['speedup']:.0%}" if "speedup" in row else ""] * bool(report["peers"])
