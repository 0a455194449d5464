from typing import Annotated, Any

import typer

from netconv.cli import common
from netconv.cli.output import print_json, print_table, progress_bar, say


def tune(
    path: common.ModelFile,
    budget: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="Start no new trial after this long.")] = 60,
    batch: common.Batch = None,
    input_shape: common.InputShape = None,
    device: common.Device = None,
    kernel_family: common.KernelFamily = None,
    kernel: common.Kernel = None,
    local_size: common.LocalSize = None,
    precision: common.Precision = common.Width.fp32,
    keep_fp32: common.KeepFp32 = None,
    as_json: common.Json = False,
) -> None:
    """Search for the fastest kernels on this device. Later runs at these shapes use them."""
    from netconv.conversion import open_model
    from netconv.formats.files import blaming
    from netconv.inputs import InputRequest, gather_inputs
    from netconv.runtime.cache_folder import cache_folder
    from netconv.runtime.opencl import device_faults
    from netconv.runtime.session import engine_of
    from netconv.runtime.tuning_cache import save_winners
    from netconv.tuning import search

    model = open_model(path)
    inputs = gather_inputs(model, InputRequest((), common.parse_shapes(input_shape), batch))
    runtime = common.Runtime(device, kernel_family, kernel, local_size, precision, keep_fp32)
    engine = engine_of(runtime.open(model, quiet=True))
    with progress_bar("Tuning") as advance, device_faults("tuning"):
        tuning = search.tune(engine, inputs, budget, advance)
    with blaming(cache_folder()):
        file = save_winners(engine.device.identity, tuning.winners)
    (print_json if as_json else _print_report)(tuning.report | {"device": str(engine.device), "file": str(file)})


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
            say(f"Rejected {rejected['kernel']} for {layer['name']}: {rejected['reason']}")
    say(f"Device time: {report['default_ms']:.3f} ms by default, {report['tuned_ms']:.3f} ms tuned.")
    if report["untried"]:
        say(f"A larger --budget would try {report['untried']} more candidates.")
    say(f"Wrote {report['file']}.")
