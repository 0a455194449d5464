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
    *,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML file. Default: beside the model.")
    ] = None,
    times: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show these times of `netconv-run --bench`, and run nothing.")
    ] = None,
    onnx: common.Onnx = None,
    request: UnseededInputFlags,
    runtime: RuntimeFlags,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Write one HTML page with the graph, and each layer's decisions, time and error. It works offline."""
    from netconv.api.reporting import report_content
    from netconv.cli.writing import guard_outputs, require_suffix
    from netconv.workflows.conversion.saving import default_output
    from netconv.workflows.report.page import write_page

    derived = [] if output else [default_output(path, ".html")]
    guard_outputs([output], derived, force=force, models=[path, onnx], inputs=request.files, others=[times])
    output = output or derived[0]
    require_suffix(output, "-o", ".html", ".htm")
    write_page(output, report_content(path, times, runtime, request, onnx))
    if as_json:
        print_json({"file": str(output)})
    else:
        say(f"Wrote {output}.")
