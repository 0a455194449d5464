"""`netconv report`."""

from pathlib import Path
from typing import Annotated

import typer

from netconv.cli import common
from netconv.cli.input_flags import UnseededInputFlags
from netconv.cli.output import print_json, say
from netconv.cli.runtime_flags import RuntimeFlags


def report(
    path: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model, a compiled .plan, or the times of `netconv-run --bench`.")
    ],
    other: Annotated[
        Path | None, typer.Argument(metavar="OTHER", help="Another conversion of the same source, to compare with.")
    ] = None,
    *,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML file. Default: beside the model.")
    ] = None,
    times: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show these times of `netconv-run --bench`, and run nothing.")
    ] = None,
    onnx: common.Onnx = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The largest relative error that the verdict accepts, as for `validate`.")
    ] = None,
    request: UnseededInputFlags,
    runtime: RuntimeFlags,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Write one HTML page with a verdict, the slowest layers, the graph and each layer's error. It works offline."""
    from netconv.api.reporting import ReportRequest, write_report
    from netconv.cli.writing import guard_outputs
    from netconv.formats.guard import require_suffix
    from netconv.workflows.conversion.saving import default_output

    models = [path, other] if other else [path]
    derived = [] if output else [default_output(path, f".vs.{other.stem}.html" if other else ".html")]
    guard_outputs([output], derived, force=force, models=[*models, onnx], inputs=request.files, others=[times])
    output = output or derived[0]
    require_suffix(output, "-o", ".html", ".htm")
    write_report(
        models, output, ReportRequest(inputs=request, runtime=runtime, onnx=onnx, tolerance=tolerance, times=times)
    )
    if as_json:
        print_json({"file": str(output)})
    else:
        say(f"Wrote {output}.")
