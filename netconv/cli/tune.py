"""`netconv tune`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from netconv.base.errors import NetconvError
from netconv.cli import common
from netconv.cli.output import print_json, print_table, say, say_wrapped
from netconv.cli.runtime_flags import RuntimeFlags
from netconv.display.progress import progress_bar


def tune(
    path: common.ModelFile,
    *,
    budget: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="Start no new trial after this long.")] = 60,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="F.toml", help="Write a config for `convert --config`.")
    ] = None,
    rewrites: Annotated[bool, typer.Option(help="Measure fusions, in-place concats and merge-separable.")] = True,
    batch: common.Batch = None,
    input_shape: common.InputShape = None,
    runtime: RuntimeFlags,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Measure what each rewrite gains, and search for the fastest kernels. Later runs at these shapes use those."""
    from netconv.api.session import session_opener
    from netconv.cli.writing import guard_outputs
    from netconv.data.inputs import InputRequest, gather_inputs
    from netconv.formats.guard import require_suffix
    from netconv.runtime.inspection.inspector import inspecting
    from netconv.workflows.conversion.workflow import open_runnable
    from netconv.workflows.tuning import workflow

    guard_outputs([output], force=force, models=[path])
    if output:
        require_suffix(output, "-o", ".toml")
    if output and not rewrites:
        raise NetconvError("-o writes what measuring the rewrites finds. Leave out --no-rewrites.")
    model = open_runnable(path, may_invent_weights=True)
    model, inputs = gather_inputs(model, InputRequest((), common.parse_shapes(input_shape), batch))
    session = session_opener(replace(runtime, progress=iter))(model)  # tuning has its own bar
    with progress_bar("Tuning") as advance, inspecting(session) as inspector:
        report = workflow.tune(inspector, inputs, budget, advance, rewrites=rewrites, config=output)
    if as_json:
        print_json(report)
        return
    if report["rewrites"]:
        _print_rewrites(report["rewrites"])
    _print_report(report)


def _print_rewrites(rewrites: list[dict[str, Any]]) -> None:
    print_table(
        ["pass", "layer", "with it, ms>", "gain, ms>", "noise, ms>", "verdict"],
        (
            [
                *(rewrite["pass"], rewrite["layers"][-1], f"{rewrite['on_ms']:.3f}"),
                *(f"{rewrite['gain_ms']:+.3f}", f"{rewrite['noise_ms']:.3f}"),
                rewrite["verdict"] + (", worth switching" if rewrite["changed"] else ""),
            ]
            for rewrite in rewrites
            if rewrite["on_ms"] is not None
        ),
    )
    counts = Counter(rewrite["verdict"] for rewrite in rewrites)
    switched = sum(rewrite["changed"] for rewrite in rewrites)
    say(f"Rewrites: {counts['gain']} gain, {counts['loss']} lose, and {counts['unclear']} are within the noise.")
    say(f"Switching {switched} makes the whole model faster." if switched else "No switch makes the model faster.")
    if counts["unmeasured"]:
        say(f"A larger --budget would measure {counts['unmeasured']} more.")
    say()


def _print_report(report: dict[str, Any]) -> None:
    print_table(
        ["layer", "default", "ms>", "tuned", "local", "ms>", "tried>"],
        (
            [
                *(layer["name"], layer["default"], f"{layer['default_ms']:.3f}"),
                *(layer["kernel"], ",".join(map(str, layer["local_size"] or ())), f"{layer['tuned_ms']:.3f}"),
                layer["tried"],
            ]
            for layer in report["layers"]
        ),
    )
    for layer in report["layers"]:
        for rejected in layer["rejected"]:
            say_wrapped(f"Rejected {rejected['kernel']} for {layer['name']}: {rejected['reason']}")
    say(f"Device time: {report['default_ms']:.3f} ms by default, {report['tuned_ms']:.3f} ms tuned.")
    if report["untried"]:
        say(f"A larger --budget would try {report['untried']} more candidates.")
    for file in filter(None, [report["file"], report["config"]]):
        say(f"Wrote {file}.")
