from pathlib import Path
from typing import Annotated

import typer

from netconv.cli import common
from netconv.cli.output import print_json, say


def report(
    path: common.ModelFile,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML file. Default: beside the model.")
    ] = None,
    onnx: common.Onnx = None,
    inputs: common.Inputs = None,
    input_shape: common.InputShape = None,
    batch: common.Batch = None,
    resize: common.Resize = None,
    mean: common.Mean = "0",
    std: common.Std = "1",
    device: common.Device = None,
    kernel_family: common.KernelFamily = None,
    kernel: common.Kernel = None,
    local_size: common.LocalSize = None,
    precision: common.Precision = common.Width.fp32,
    keep_fp32: common.KeepFp32 = None,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Write one HTML page with the graph, and each layer's decisions, time and error. It works offline."""
    from netconv.cli.writing import guard_outputs, require_suffix
    from netconv.conversion.saving import default_output
    from netconv.conversion.workflow import open_model
    from netconv.data.inputs import InputRequest
    from netconv.report.content import gather_content
    from netconv.report.page import write_page

    derived = [] if output else [default_output(path, ".html")]
    guard_outputs([output], derived, force=force, models=[path, onnx], inputs=inputs)
    output = output or derived[0]
    require_suffix(output, "-o", ".html", ".htm")
    request = InputRequest(
        inputs or (), common.parse_shapes(input_shape), batch, 0, common.image_options(resize, mean, std)
    )
    runtime = common.Runtime(device, kernel_family, kernel, local_size, precision, keep_fp32)
    write_page(output, gather_content(open_model(path), path.name, runtime.open, request, onnx))
    if as_json:
        print_json({"file": str(output)})
    else:
        say(f"Wrote {output}.")
