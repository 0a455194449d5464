"""The flags that say what a command feeds to the model."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from netconv.base.errors import NetconvError
from netconv.cli.common import Batch, InputShape, parse_shapes
from netconv.cli.flag_groups import FlagGroup

if TYPE_CHECKING:
    from netconv.data.images import ImageOptions
    from netconv.data.inputs import InputRequest

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="[NAME=]FILE",
        help="A .npz, .npy or image file (repeatable), or a folder of them. Default: seeded random values.",
    ),
]
Resize = Annotated[
    str | None,
    typer.Option(metavar="H,W", help="Resize images to this. With --crop, one number is for the shorter side."),
]
Crop = Annotated[str | None, typer.Option(metavar="H,W", help="Then take this much from their centres.")]
Mean = Annotated[str, typer.Option(metavar="R,G,B", help="Subtract this from images, whose values run from 0 to 1.")]
Std = Annotated[str, typer.Option(metavar="R,G,B", help="Then divide images by this.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of random inputs and of random operators.")]


def _request(
    inputs: Inputs = None,
    input_shape: InputShape = None,
    batch: Batch = None,
    seed: Seed = 0,
    resize: Resize = None,
    crop: Crop = None,
    mean: Mean = "0",
    std: Std = "1",
) -> "InputRequest":
    from netconv.data.inputs import InputRequest

    if inputs and not all(inputs):
        raise NetconvError("--input is empty. Leave it out to get random inputs.")
    return InputRequest(inputs or (), parse_shapes(input_shape), batch, seed, image_options(resize, crop, mean, std))


def image_options(*texts: str | None) -> "ImageOptions":
    from netconv.data.images import ImageOptions

    def numbers(text: str) -> Sequence[float] | str:
        try:
            return [float(part) for part in re.split(r"\s*[,x]\s*", text.strip(" []()"))]
        except ValueError:
            return text

    return ImageOptions.of(*(None if text is None else numbers(text) for text in texts))


InputFlags = Annotated["InputRequest", FlagGroup.of(_request)]
UnseededInputFlags = Annotated["InputRequest", FlagGroup.of(_request, without=["seed"])]
# For `compile`, whose own --input-shape and --batch take ranges.
SampleFlags = Annotated["InputRequest", FlagGroup.of(_request, without=["seed", "batch", "input_shape"])]
# For `bench`, whose own --batch takes several sizes.
UnbatchedInputFlags = Annotated["InputRequest", FlagGroup.of(_request, without=["seed", "batch"])]
