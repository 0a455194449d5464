"""Options that several commands share, and their parsing."""

import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from netconv.base.errors import NetconvError

ModelFile = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="A converted .json, or an .onnx or DLPrimitives .js to convert in memory."),
]
RunnableFile = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A converted .json, a compiled .plan, or an .onnx or DLPrimitives .js.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Force = Annotated[
    bool, typer.Option("--force", help="Replace files that you did not name and netconv did not write. Never an input.")
]
InputShape = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=1,3,224,224", help="An input's shape, or a named dimension's size. Repeatable."),
]
Batch = Annotated[int | None, typer.Option(min=1, help="The size of each input's first axis.")]
Torch = Annotated[
    str | None,
    typer.Option(metavar="SPEC", help="The PyTorch model: a .pt2 or TorchScript file, or package.module:factory."),
]
Weights = Annotated[Path | None, typer.Option(help="A state dict or .safetensors file for the factory's module.")]
Onnx = Annotated[Path | None, typer.Option(help="The ONNX source. Default: the one that the model records.")]


class PrecisionChoice(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"


def parse_sizes(entries: Sequence[str] | None, option: str, example: str, least: int = 1) -> dict[str, tuple[int, ...]]:
    """Parses entries such as x=1,3,224,224. Each size is 1 or more, but a single size may be as small as `least`."""
    sizes = {}
    for entry in entries or ():
        name, _, text = entry.rpartition("=")
        numbers = re.split(r"\s*[,x]\s*", text.strip(" []()"))
        minimum = least if len(numbers) == 1 else 1
        if not name or not all(number.isdecimal() and int(number) >= minimum for number in numbers):
            raise NetconvError(f"{option} takes a name and positive sizes, such as {example}, not {entry!r}.")
        sizes[name] = tuple(map(int, numbers))
    return sizes


def parse_shapes(entries: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    return parse_sizes(entries, "--input-shape", "x=1,3,224,224", least=0)
