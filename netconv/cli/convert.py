from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from netconv.cli import common
from netconv.cli.output import print_json, print_table, say
from netconv.cli.validate import print_validation
from netconv.model.errors import NetconvError


def convert(
    source: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The ONNX file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The JSON file. Default: beside the source.")
    ] = None,
    input_shape: common.InputShape = None,
    batch: common.Batch = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Cut the model at these tensors or layers.")
    ] = None,
    disable_fusing: Annotated[
        list[str] | None,
        typer.Option(
            "--disable-fusing",
            "--finegrain_fusing",
            metavar="LAYERS",
            help="Leave these layers as the source has them.",
        ),
    ] = None,
    disable_pass: Annotated[
        list[str] | None, typer.Option(metavar="PASS[=LAYERS]", help="Turn a pass off, or off for some layers.")
    ] = None,
    enable_pass: Annotated[list[str] | None, typer.Option(metavar="PASS", help="Turn a pass on.")] = None,
    passes: Annotated[list[str] | None, typer.Option(metavar="LIST", help="Run only these passes, or `none`.")] = None,
    relu6_to_relu: Annotated[
        bool, typer.Option("--relu6-to-relu", help="Replace ReLU6 by ReLU. Changes results.")
    ] = False,
    config: Annotated[Path | None, typer.Option(help="A TOML file of these options. Flags add to it.")] = None,
    validate: Annotated[
        bool, typer.Option("--validate", help="Then compare the written model with the source.")
    ] = False,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Convert and optimize an ONNX model into JSON and HDF5."""
    from netconv import conversion
    from netconv.formats.native import load, save, weights_path
    from netconv.summary import conversion_summary

    if device and not validate:
        raise NetconvError("--device is for --validate. The converted model suits every device.")
    model = conversion.convert(
        source,
        input_shape=common.parse_shapes(input_shape),
        batch=batch,
        outputs=outputs or (),
        passes=passes,
        enable_pass=enable_pass or (),
        disable_pass=disable_pass or (),
        disable_fusing=disable_fusing or (),
        relu6_to_relu=relu6_to_relu,
        config=config,
    )
    path = output or source.with_suffix(".json")
    save(model, path)
    report = conversion_summary(model) | {"files": [str(path), str(weights_path(path))]}
    if not as_json:
        _print_summary(report)
    passed = True
    if validate:
        from netconv.inputs import InputRequest
        from netconv.validation import workflow

        written = load(path)
        result = workflow.validate(written, common.Runtime(device).open, InputRequest())
        report["validation"], passed = asdict(result), result.passed
        if not as_json:
            print_validation(result)
    if as_json:
        print_json(report)
    if not passed:
        raise typer.Exit(1)


def _print_summary(report: dict[str, Any]) -> None:
    say(f"Layers: {report['layers_before']} before, {report['layers_after']} after.")
    print_table(
        ["pass", "applied>", "declined>", "disabled>"],
        (
            [each["name"], each["applied"], each["declined"], each["disabled"]]
            if each["enabled"]
            else [each["name"], "off"]
            for each in report["passes"]
        ),
    )
    say(f"Wrote {' and '.join(report['files'])}.")
