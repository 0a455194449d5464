from pathlib import Path
from typing import Annotated

import typer

from netconv.cli import common
from netconv.cli.output import notice, print_json, print_table, say


def run(
    path: common.ModelFile,
    inputs: common.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz or .npy.")
    ] = None,
    input_shape: common.InputShape = None,
    batch: common.Batch = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    kernel_family: common.KernelFamily = None,
    kernel: common.Kernel = None,
    local_size: common.LocalSize = None,
    as_json: common.Json = False,
) -> None:
    """Run a model on an OpenCL device."""
    from netconv.conversion import open_model
    from netconv.formats.tensor_files import write_arrays
    from netconv.inputs import InputRequest, gather_inputs

    model = open_model(path)
    arrays = gather_inputs(model, InputRequest(inputs or (), common.parse_shapes(input_shape), batch, seed))
    if not inputs:
        notice("Notice: there is no --input, so the inputs are random.")
    results = common.open_session(model, device, kernel_family, kernel, local_size).run(arrays)
    if output:
        write_arrays(output, results)
    if as_json:
        listed = [{"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()]
        print_json({"outputs": listed, "file": output and str(output)})
        return
    print_table(
        ["output", "type", "shape", "min>", "max>"],
        (
            [name, array.dtype, list(array.shape), *(f"{float(f()):.6g}" for f in (array.min, array.max) if array.size)]
            for name, array in results.items()
        ),
    )
    if output:
        say(f"Wrote {output}.")
