"""The flags of `convert` that say how to quantize, and on which sample inputs."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from netconv.cli.flag_groups import FlagGroup
from netconv.cli.input_flags import Crop, Mean, Resize, Std, image_options

CalibrationSize = Annotated[int | None, typer.Option(min=1, help="Calibrate on at most so many items. Default: 512.")]


class ArithmeticChoice(StrEnum):
    int8 = "int8"


class WidthChoice(StrEnum):
    int8 = "int8"
    int4 = "int4"


def _keywords(
    quantize: Annotated[
        ArithmeticChoice | None, typer.Option(help="Multiply integers. Needs --calibration. Changes results.")
    ] = None,
    quantize_weights: Annotated[
        WidthChoice | None, typer.Option(help="Round weights and embedding tables alone. Changes results.")
    ] = None,
    keep_int8: Annotated[
        list[str] | None, typer.Option(metavar="LAYERS", help="With int4: round these layers' weights to int8.")
    ] = None,
    calibration: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Sample inputs for quantizing: .npz, .npy or image files.")
    ] = None,
    calibration_size: CalibrationSize = None,
    resize: Resize = None,
    crop: Crop = None,
    mean: Mean = "0",
    std: Std = "1",
) -> dict[str, Any]:
    from netconv.workflows.conversion.calibrating import folder_or_mark

    keywords: dict[str, Any] = {
        "quantize": quantize and quantize.value,
        "quantize_weights": quantize_weights and quantize_weights.value,
        "keep_int8": keep_int8 or (),
        "calibration": folder_or_mark(calibration),
        "calibration_size": calibration_size,
    }
    if (resize, crop, mean, std) != (None, None, "0", "1"):  # reading images takes a further library
        keywords |= image_options(resize, crop, mean, std).as_keywords()
    return keywords


QuantizingFlags = Annotated[dict[str, Any], FlagGroup.of(_keywords)]
