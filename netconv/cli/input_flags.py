"""The flags that say what a command feeds to the model."""

import math
import re
from typing import TYPE_CHECKING, Annotated

import typer

from netconv.cli.common import Batch, InputShape, parse_shapes
from netconv.cli.flag_groups import FlagGroup
from netconv.model.errors import NetconvError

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
Resize = Annotated[str | None, typer.Option(metavar="H,W", help="Resize images to this. Default: the model's size.")]
Mean = Annotated[str, typer.Option(metavar="R,G,B", help="Subtract this from images, whose values run from 0 to 1.")]
Std = Annotated[str, typer.Option(metavar="R,G,B", help="Then divide images by this.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of random inputs and of random operators.")]


def _request(
    inputs: Inputs = None,
    input_shape: InputShape = None,
    batch: Batch = None,
    seed: Seed = 0,
    resize: Resize = None,
    mean: Mean = "0",
    std: Std = "1",
) -> "InputRequest":
    from netconv.data.inputs import InputRequest

    return InputRequest(inputs or (), parse_shapes(input_shape), batch, seed, _image_options(resize, mean, std))


def _image_options(resize: str | None, mean: str, std: str) -> "ImageOptions":
    from netconv.data.images import ImageOptions

    def numbers(text: str, option: str, example: str) -> tuple[float, ...]:
        try:
            values = tuple(float(part) for part in re.split(r"\s*[,x]\s*", text.strip(" []()")))
        except ValueError:
            values = (math.nan,)
        is_size = option == "--resize"
        if is_size and (len(values) > 2 or not all(value.is_integer() and value > 0 for value in values)):
            values = (math.nan,)
        if not all(map(math.isfinite, values)) or (option == "--std" and not all(values)):
            raise NetconvError(f"{option} takes numbers such as {example}, not {text!r}.")
        return values

    sizes = [int(size) for size in numbers(resize, "--resize", "224,224")] if resize else None
    size = (sizes[0], sizes[-1]) if sizes else None
    return ImageOptions(size, numbers(mean, "--mean", "0.485,0.456,0.406"), numbers(std, "--std", "0.229,0.224,0.225"))


InputFlags = Annotated["InputRequest", FlagGroup.of(_request)]
UnseededInputFlags = Annotated["InputRequest", FlagGroup.of(_request, without=["seed"])]
# For `bench`, whose own --batch takes several sizes.
UnbatchedInputFlags = Annotated["InputRequest", FlagGroup.of(_request, without=["seed", "batch"])]
