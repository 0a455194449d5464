"""Writes what PyTorch gives as ONNX, and reads a .pt2 file as that."""

import copy
import functools
import tempfile
from pathlib import Path
from typing import Any

import onnx

from netconv.formats.files import refuse_pointer, sha256_of
from netconv.formats.pytorch.library import quietly, require_exporter

_NAME = "program.onnx"


def export_program(program: Any, path: Path) -> None:
    require_exporter()
    from netconv.formats.pytorch.branches import warn_of_ranges
    from netconv.formats.pytorch.translating import Interface, translate

    with quietly("PyTorch cannot translate the program into ONNX"):
        translate(copy.deepcopy(program), path, Interface())
    warn_of_ranges(program)


def pt2_as_onnx(path: Path) -> onnx.ModelProto:
    refuse_pointer(path)
    return onnx.load(Path(_translated(path.resolve(), sha256_of([path])).name, _NAME))


@functools.lru_cache(1)  # a validation reads its source many times, and a translation takes seconds
def _translated(path: Path, digest: str) -> tempfile.TemporaryDirectory[str]:
    require_exporter()
    import torch

    with quietly("PyTorch cannot load it as a program from torch.export.save"), path.open("rb") as file:
        program = torch.export.load(file)
    folder = tempfile.TemporaryDirectory(prefix="netconv-")
    export_program(program, Path(folder.name, _NAME))
    return folder
