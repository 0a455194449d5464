"""Options that several commands share, and their parsing."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from netconv.cli.output import compiling
from netconv.model.errors import NetconvError

if TYPE_CHECKING:
    from netconv.data.images import ImageOptions
    from netconv.model.graph import Model
    from netconv.peers.pytorch import TorchModel
    from netconv.runtime.session import Session


class Family(StrEnum):
    cpu = "cpu"
    gpu = "gpu"


class Width(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"


ModelFile = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="A converted .json, or an .onnx or DLPrimitives .js to convert in memory."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace files that you did not name and netconv did not write. Never an input.")
]
InputShape = Annotated[list[str] | None, typer.Option(metavar="NAME=1,3,224,224", help="An input's shape. Repeatable.")]
Batch = Annotated[int | None, typer.Option(min=1, help="The size of each input's first axis.")]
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
Seed = Annotated[int, typer.Option(min=0, help="The seed of random inputs.")]
Device = Annotated[str | None, typer.Option(help="A number from `netconv devices`, cpu, gpu or part of a name.")]
KernelFamily = Annotated[Family | None, typer.Option(help="Run this family's kernels, whatever the device is.")]
Kernel = Annotated[list[str] | None, typer.Option(metavar="LAYER=NAME", help="Force a layer's kernel. Repeatable.")]
LocalSize = Annotated[list[str] | None, typer.Option(metavar="LAYER=8,8,1", help="Force a layer's work-group size.")]
Precision = Annotated[Width, typer.Option(help="fp16 stores weights and activations as half, and sums in float32.")]
KeepFp32 = Annotated[list[str] | None, typer.Option(metavar="LAYERS", help="With fp16: layers that stay float32.")]
Torch = Annotated[
    str | None,
    typer.Option(metavar="SPEC", help="The PyTorch model: a .pt2 or TorchScript file, or package.module:factory."),
]
Weights = Annotated[Path | None, typer.Option(help="A state dict or .safetensors file for the factory's module.")]
Onnx = Annotated[Path | None, typer.Option(help="The ONNX source. Default: the one that the model records.")]


def parse_sizes(entries: Sequence[str] | None, option: str, example: str) -> dict[str, tuple[int, ...]]:
    sizes = {}
    for entry in entries or ():
        name, _, text = entry.rpartition("=")
        numbers = re.split(r"\s*[,x]\s*", text.strip(" []()"))
        if not name or not all(number.isdecimal() and int(number) > 0 for number in numbers):
            raise NetconvError(f"{option} takes a name and positive sizes, such as {example}, not {entry!r}.")
        sizes[name] = tuple(map(int, numbers))
    return sizes


def parse_shapes(entries: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    return parse_sizes(entries, "--input-shape", "x=1,3,224,224")


def image_options(resize: str | None, mean: str, std: str) -> "ImageOptions":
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


def torch_model(spec: str | None, weights: Path | None) -> "TorchModel | None":
    from netconv.peers.pytorch import TorchModel

    if weights and not spec:
        raise NetconvError("--weights needs --torch package.module:factory.")
    return TorchModel(spec, weights) if spec else None


@dataclass(frozen=True)
class Runtime:
    """The flags of every command that executes a model."""

    device: str | None = None
    family: Family | None = None
    kernel: Sequence[str] | None = None
    local_size: Sequence[str] | None = None
    precision: Width = Width.fp32
    keep_fp32: Sequence[str] | None = None

    def open(self, model: "Model", *, quiet: bool = False) -> "Session":
        from netconv.runtime.session import Session

        kernels = {}
        for entry in self.kernel or ():
            layer, _, name = entry.rpartition("=")
            if not layer or not name:
                raise NetconvError(f"--kernel takes a layer and a kernel, such as conv1=conv_plain, not {entry!r}.")
            kernels[layer] = name
        return Session(
            model,
            device=self.device,
            kernel_family=self.family.value if self.family else None,
            kernels=kernels,
            local_sizes=parse_sizes(self.local_size, "--local-size", "conv1=8,8,1"),
            precision=self.precision.value,
            keep_fp32=self.keep_fp32 or (),
            progress=iter if quiet else compiling,
        )
