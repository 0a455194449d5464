"""`netconv validate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from netconv.cli import common
from netconv.cli.input_flags import InputFlags
from netconv.cli.output import print_json, show
from netconv.cli.runtime_flags import RuntimeFlags
from netconv.cli.training_flags import TrainingFlags
from netconv.display.validation import training_blocks, validation_blocks


def validate(
    path: common.RunnableFile,
    *,
    torch: common.Torch = None,
    weights: common.Weights = None,
    onnx: common.Onnx = None,
    inputs: InputFlags,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The largest relative error. Default: 1e-3, or 3e-2 in half precision.")
    ] = None,
    max_drop: Annotated[
        float | None,
        typer.Option(
            metavar="POINTS", help="Judge by top-1 accuracy on a folder of classes: the most that it may lose."
        ),
    ] = None,
    per_layer: Annotated[
        bool, typer.Option("--per-layer", help="Compare every layer too, and say what is at fault.")
    ] = False,
    blame: Annotated[
        bool, typer.Option("--blame", help="Find the rewrites at fault, and the flags against them.")
    ] = False,
    labels: Annotated[
        Path | None, typer.Option(help="For a folder with a subfolder for each class: one class name on each line.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on any mismatch, whatever might explain it.")] = False,
    training: TrainingFlags,
    runtime: RuntimeFlags,
    as_json: common.Json = False,
) -> None:
    """Compare a model's outputs with PyTorch's, or with its ONNX source's. Exits 1 if they disagree."""
    from netconv.api.requests import ValidateRequest, torch_model
    from netconv.api.results import ValidationResult
    from netconv.api.validating import run_validation

    request = ValidateRequest(
        inputs=inputs,
        runtime=replace(runtime, seed=inputs.seed),
        training=training,
        torch=torch_model(torch, weights),
        onnx=onnx,
        tolerance=tolerance,
        max_drop=max_drop,
        per_layer=per_layer,
        blame=blame,
        labels=labels,
        strict=strict,
    )
    result = run_validation(path, request)
    if as_json:
        print_json(result.as_json())
    elif isinstance(result, ValidationResult):
        show(validation_blocks(result))
    else:
        show(training_blocks(result, shows_all=per_layer))
    if not result.passed:
        raise typer.Exit(1)
