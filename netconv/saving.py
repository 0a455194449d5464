"""Writes a model in any of the formats, and never over a file that it came from."""

import os
from pathlib import Path
from typing import Literal

from netconv.formats import native
from netconv.model.errors import NetconvError
from netconv.model.graph import Model

Format = Literal["netconv", "onnx", "dlprim"]

_SUFFIXES: dict[Format, str] = {"netconv": ".json", "onnx": ".opt.onnx", "dlprim": ".js"}


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes `path` and, beside it, the weights. The suffix .onnx chooses ONNX, and .js DLPrimitives' format."""
    write_model(model, Path(path), format_of(Path(path)))


def format_of(path: Path) -> Format:
    return "onnx" if path.suffix.lower() == ".onnx" else "dlprim" if path.suffix.lower() == ".js" else "netconv"


def default_output(source: Path, kind: Format) -> Path:
    return source.with_suffix(_SUFFIXES[kind])


def write_model(model: Model, path: Path, kind: Format, dlp: Path | None = None, h5: Path | None = None) -> list[Path]:
    """Returns the files written. `dlp` and `h5` are for DLPrimitives' format."""
    if path.is_dir() or not path.name or (kind != "onnx" and path.suffix.lower() in (".dlp", ".h5", ".onnx")):
        raise NetconvError(f"{path} cannot be the output. Give a file name that ends in {_SUFFIXES[kind]}.")
    if kind == "netconv":
        _protect(model, [path, native.weights_path(path)], may_resave=True)
        native.save(model, path)
        return [path, native.weights_path(path)]
    # Imported here, so that a conversion pays for its own format alone.
    if kind == "onnx":
        from netconv.formats.onnx_export import write_onnx

        _protect(model, [path])
        return write_onnx(model, path)
    from netconv.formats.dlprim.writing import write_dlprim

    dlp = dlp if dlp or h5 else path.with_suffix(".dlp")
    _protect(model, [file for file in (path, dlp, h5) if file])
    return write_dlprim(model, path, dlp, h5)


def _protect(model: Model, outputs: list[Path], *, may_resave: bool = False) -> None:
    resolved = [path.resolve() for path in outputs]
    if len(set(resolved)) < len(resolved):
        raise NetconvError(f"The outputs {', '.join(map(str, outputs))} need different names.")
    sources = [model.source.path] if model.source else []
    if not (may_resave and tuple(resolved) == model.read_from):
        sources += model.read_from
    for path in outputs:
        if path.is_dir():
            raise NetconvError(f"{path} is a folder, and cannot be an output.")
        if path.exists() and any(each.exists() and path.samefile(each) for each in sources):
            raise NetconvError(f"Writing {path} would overwrite the source. Choose another name with -o.")
