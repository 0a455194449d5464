"""Gives a source in memory a temporary file, since the references and `blame` read the source again."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import onnx
from google.protobuf.message import EncodeError

from netconv.base.errors import NetconvError
from netconv.formats.protos.structure import stored_tensors
from netconv.formats.pytorch.library import is_module, is_program, require_exporter
from netconv.formats.pytorch.reading import export_program
from netconv.ir.graph import Model


class TorchModule(Protocol):
    """A module or an ExportedProgram. PyTorch is optional, so its own types cannot stand here."""

    def named_parameters(self) -> Any: ...


SourceLike = str | os.PathLike[str] | onnx.ModelProto | TorchModule
NAME = "model.onnx"


@dataclass(frozen=True)
class ModuleExport:
    """How to export the source, if that is a PyTorch module."""

    example_inputs: Any = None
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None
    for_training: bool = False


def from_source(
    source: SourceLike, read: Callable[[Path], Model], argument: str = "source", export: ModuleExport | None = None
) -> Model:
    """Calls `read` with the source's path. A temporary file lasts as long as the model and its copies.

    This is where a public function's source is checked, and `argument` is its name there.
    """
    export = export or ModuleExport()
    if not is_module(source) and (export.example_inputs is not None or export.dynamic_axes):
        raise NetconvError("example_inputs and dynamic_axes go with a PyTorch module. Any other source has its own.")
    if isinstance(source, str | os.PathLike):
        return read(Path(source))
    source = getattr(source, "model_proto", source)  # what torch.onnx.export returns
    folder = tempfile.TemporaryDirectory(prefix="netconv-")
    path = Path(folder.name, NAME).resolve()
    if is_module(source):
        _write_module(source, export, path)
    elif is_program(source):
        export_program(source, path)
    elif isinstance(source, onnx.ModelProto):
        _write_proto(source, path)
    else:
        expected = "text or a path or a ModelProto or a PyTorch module"
        raise NetconvError(f"{argument} must be {expected}, and not this {type(source).__name__}.")
    try:
        model = read(path)
    except NetconvError as error:
        raise type(error)(str(error).replace(str(path), f"The {type(source).__name__}")) from error
    if model.source:
        model.source = replace(model.source, keeper=folder)
    return model


def _write_module(module: Any, export: ModuleExport, path: Path) -> None:
    if export.example_inputs is None:
        raise NetconvError(
            "A PyTorch module must be exported first, which takes example inputs. "
            "Give those to convert or Trainer, as in netconv.convert(module, example_inputs=(x,))."
        )
    require_exporter()
    from netconv.formats.pytorch.capturing import export_module

    export_module(module, export.example_inputs, export.dynamic_axes or {}, path, for_training=export.for_training)


def _write_proto(proto: onnx.ModelProto, path: Path) -> None:
    if any(onnx.external_data_helper.uses_external_data(tensor) for tensor in stored_tensors(proto)):
        raise NetconvError("The ModelProto's weights lie in files that it cannot find. Give the model's path instead.")
    try:
        path.write_bytes(proto.SerializeToString())
    except (EncodeError, OSError) as error:
        raise NetconvError(f"The ModelProto cannot be stored: {error}. Save it yourself, and give its path.") from error
