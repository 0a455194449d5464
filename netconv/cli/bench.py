from typing import Annotated, Any

import typer

from netconv.cli import common
from netconv.cli.output import print_json, print_table, say


def bench(
    path: common.ModelFile,
    batch: common.Batch = None,
    warmup: Annotated[int, typer.Option(min=0, help="Runs before the timed ones.")] = 5,
    iters: Annotated[int, typer.Option(min=1, help="Timed runs.")] = 20,
    per_layer: Annotated[
        bool, typer.Option("--per-layer", help="Also show each layer's status, kernel and time.")
    ] = False,
    vs: Annotated[str, typer.Option(metavar="ENGINES", help="Also time onnxruntime or torch, or both.")] = "",
    torch: common.Torch = None,
    weights: common.Weights = None,
    onnx: common.Onnx = None,
    inputs: common.Inputs = None,
    input_shape: common.InputShape = None,
    device: common.Device = None,
    kernel_family: common.KernelFamily = None,
    kernel: common.Kernel = None,
    local_size: common.LocalSize = None,
    as_json: common.Json = False,
) -> None:
    """Time a model, from host array to host array."""
    from netconv.benchmark.peers import find_peers
    from netconv.benchmark.workflow import benchmark
    from netconv.conversion import open_model
    from netconv.inputs import InputRequest, gather_inputs

    model = open_model(path)
    arrays = gather_inputs(model, InputRequest(inputs or (), common.parse_shapes(input_shape), batch))
    peers = find_peers(model, vs.replace(",", " ").split(), onnx, common.torch_model(torch, weights))
    session = common.open_session(model, device, kernel_family, kernel, local_size)
    report = benchmark(model, session, arrays, warmup=warmup, iters=iters, peers=peers, per_layer=per_layer)
    (print_json if as_json else _print_report)(report)


def _print_report(report: dict[str, Any]) -> None:
    def milliseconds(value: float) -> str:
        return f"{value:.3f}" if value else ""

    def sizes(size: tuple[int, ...] | None) -> str:
        return ",".join(map(str, size or ()))

    if "layers" in report:
        print_table(
            ["layer", "type", "status", "kernel", "device ms>", "host ms>", "global", "local", "note"],
            (
                [
                    *(row[key] for key in ("name", "type", "status", "kernel")),
                    *(milliseconds(row[key]) for key in ("device_ms", "host_ms")),
                    *(sizes(row[key]) for key in ("global_size", "local_size")),
                    row["reason"],
                ]
                for row in report["layers"]
            ),
        )
    say(f"{report['device']}, batch {report['batch']}, {report['iters']} runs after {report['warmup']} warm-up runs:")
    print_table(
        [
            "engine",
            "median ms>",
            "spread ms>",
            "min ms>",
            "max ms>",
            "items/s>",
            *(["netconv's speed>"] if report["peers"] else []),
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
