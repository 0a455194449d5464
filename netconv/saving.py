"""Writes a model in any of the formats, and never over a file that it came from."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from netconv.formats import native
from netconv.formats.files import blaming
from netconv.formats.sources import open_source, source_files
from netconv.model.errors import NetconvError
from netconv.model.graph import Model

Format = Literal["netconv", "onnx", "dlprim"]

_SUFFIXES: dict[Format, str] = {"netconv": ".json", "onnx": ".opt.onnx", "dlprim": ".js"}
_MISLEADING: dict[Format, tuple[str, ...]] = {
    "netconv": (".dlp", ".h5", ".js", ".onnx"),
    "onnx": (".dlp", ".h5", ".js", ".json"),
    "dlprim": (".dlp", ".h5", ".onnx"),
}


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes `path` and, beside it, the weights. The suffix .onnx chooses ONNX, and .js DLPrimitives' format."""
    write_model(model, Path(path), format_of(Path(path)))


def format_of(path: Path) -> Format:
    return "onnx" if path.suffix.lower() == ".onnx" else "dlprim" if path.suffix.lower() == ".js" else "netconv"


def default_output(source: Path, kind: Format) -> Path:
    return source.with_suffix(_SUFFIXES[kind])


def write_model(model: Model, path: Path, kind: Format, dlp: Path | None = None, h5: Path | None = None) -> list[Path]:
    """Returns the files written. `dlp` and `h5` are for DLPrimitives' format."""
    if path.is_dir() or not path.name or path.suffix.lower() in _MISLEADING[kind]:
        raise NetconvError(
            f"{path} cannot be the output. Give a file name that ends in .{_SUFFIXES[kind].rpartition('.')[2]}."
        )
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
    if sources and sources[0] not in model.read_from:
        with suppress(NetconvError), blaming(sources[0]):  # it may be gone
            sources = source_files(sources[0], open_source(sources[0], with_weights=False, may_invent_weights=True))
    if not (may_resave and tuple(resolved) == model.read_from):
        sources += model.read_from
    for path in outputs:
        if path.is_dir():
            raise NetconvError(f"{path} is a folder, and cannot be an output.")
        if path.exists() and any(each.exists() and path.samefile(each) for each in sources):
            raise NetconvError(f"Writing {path} would overwrite the source. Choose another name with -o.")
