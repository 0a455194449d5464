"""Writes a model in any of the formats."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError, abridged
from netconv.formats.files import blaming
from netconv.formats.guard import WriteGuard, files_of_source
from netconv.formats.native import pair
from netconv.formats.opening import kind_of
from netconv.formats.writing.companions import namesake, weights_beside
from netconv.ir.graph import Model
from netconv.passes.quantize.half_weights import HALF_WEIGHTS
from netconv.passes.quantize.quantize import QUANTIZE
from netconv.passes.quantize.quantize_weights import QUANTIZE_WEIGHTS

log = logging.getLogger(__name__)

Format = Literal["netconv", "onnx", "dlprim"]

SUFFIXES: dict[Format, str] = {"netconv": ".json", "onnx": ".opt.onnx", "dlprim": ".js"}
_MISLEADING: dict[Format, tuple[str, ...]] = {
    "netconv": (".dlp", ".h5", ".js", ".onnx", ".pt2"),
    "onnx": (".dlp", ".h5", ".js", ".json", ".pt2"),
    "dlprim": (".dlp", ".h5", ".onnx", ".pt2"),
}


@dataclass(frozen=True)
class OutputFiles:
    """The format and the files that a model is written to."""

    kind: Format
    path: Path
    h5: Path | None = None
    dlp: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.path, self.dlp, self.h5) if file]


@checked_call()
def save(model: Model, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Writes a model to `path`, in netconv's format with its weights in an .h5 file beside it.

    A path that ends in .onnx gets ONNX instead, and one that ends in .js gets DLPrimitives' format. `force` lets the
    weights replace a file that netconv did not write. The model's source is never replaced.
    """
    destination = destination_of(Path(path), format_of(Path(path)))
    guard = WriteGuard(_origins(model, destination), force=force)
    guard.check(named=destination.files[:1], derived=destination.files[1:])
    write_model(model, destination, guard)


def _is_from_source(model: Model) -> bool:
    """Returns whether the model was converted in this process, and not loaded from a converted file."""
    return model.source is not None and Path(os.path.realpath(model.source.path)) in model.read_from


def _origins(model: Model, destination: OutputFiles) -> Iterator[Path]:
    """Yields the model's files that must not be replaced. A loaded model may be saved back to its own path."""
    is_from_source = _is_from_source(model)
    is_saved_back = destination.kind == "netconv" and model.read_from[:1] == (destination.path.resolve(),)
    if is_from_source or not is_saved_back:
        yield from model.read_from
    if model.source and not is_from_source:
        yield from files_of_source(model.source.path)


def format_of(path: Path) -> Format:
    by_suffix: dict[str, Format] = {".onnx": "onnx", ".js": "dlprim"}
    return by_suffix.get(path.suffix.lower(), "netconv")


def default_output(model: Path, suffix: str) -> Path:
    with blaming(model):
        is_description = kind_of(model) in ("netconv", "dlprim")
    return namesake(model, suffix) if is_description else model.parent / f"{model.stem}{suffix}"


def destination_of(path: Path, kind: Format, dlp: Path | None = None, h5: Path | None = None) -> OutputFiles:
    """Checks the output's name, and chooses the file for its weights. `dlp` and `h5` are for DLPrimitives' format."""
    if os.path.isdir(path) or not path.name or path.suffix.lower() in _MISLEADING[kind]:
        raise NetconvError(
            f"{path} cannot be the output. Give a file name that ends in .{SUFFIXES[kind].rpartition('.')[2]}."
        )
    if kind == "netconv":
        h5 = weights_beside(path, ".h5")
    elif kind == "dlprim" and not dlp and not h5:
        dlp = weights_beside(path, ".dlp")
    return OutputFiles(kind, path, h5, dlp)


def write_model(model: Model, destination: OutputFiles, guard: WriteGuard) -> list[Path]:
    """Writes the model to a destination that `guard` has checked, and returns the files written."""
    if model.training_states and destination.kind != "netconv":
        raise NetconvError("A training step has netconv's own operators, and so can be written only in its format.")
    # Imported here, so that a conversion pays for its own format alone.
    if destination.kind == "onnx":
        from netconv.formats.onnx.exporting import write_onnx

        return write_onnx(model, destination.path, guard)
    if destination.kind == "dlprim":
        from netconv.formats.dlprim.writing import write_dlprim

        _check_rounded_weights(model)
        write_dlprim(model, destination.path, destination.dlp, destination.h5)
    else:
        assert destination.h5 is not None
        pair.save(model, destination.path, destination.h5)
    return destination.files


@contextlib.contextmanager
def written_temporarily(model: Model, kind: Format) -> Iterator[list[Path]]:
    """Yields the model's files in a folder that lasts for the block. The first is the one to open."""
    with tempfile.TemporaryDirectory(prefix="netconv-") as folder:
        yield write_model(model, destination_of(Path(folder, f"model{SUFFIXES[kind]}"), kind), WriteGuard(()))


def _check_rounded_weights(model: Model) -> None:
    """Refuses to round weights only to store them as float32. A loaded model's are rounded already, so it warns."""
    roundings = [
        ("--quantize", "quantized", QUANTIZE),
        ("--quantize-weights", "quantized", QUANTIZE_WEIGHTS),
        ("--precision fp16", "half", HALF_WEIGHTS),
    ]
    for flag, kind, rule in roundings:
        if not (layers := model.layers_rewritten_by(rule.name)):
            continue
        problem = (
            f"DLPrimitives' format holds only float32, so the {kind} weights of {abridged(map(repr, layers), 3)} "
            "lose accuracy and save no space."
        )
        if _is_from_source(model):
            raise NetconvError(f"{problem} Leave out {flag}, or write netconv's own format or ONNX.")
        log.warning(f"{problem} For exact weights, convert the source without {flag}.")
