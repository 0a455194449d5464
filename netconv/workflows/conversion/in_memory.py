"""Gives a source in memory a temporary file, since the references and `blame` read the source again."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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


@dataclass(frozen=True)
class SourceFile:
    path: Path
    keeper: object = None  # keeps a temporary file alive
    example: Any = None  # the Example with which a module was exported

    def kept_by(self, model: Model) -> Model:
        """Makes a temporary file last as long as the model that was read from it, and that model's copies."""
        if self.keeper and model.source:
            model.source = replace(model.source, keeper=self.keeper)
        return model


@contextmanager
def source_file(
    source: SourceLike, argument: str = "source", export: ModuleExport | None = None
) -> Iterator[SourceFile]:
    """Gives the source as a file. An error in the block names a source in memory by its type, and not by that file.

    This is where a public function's source is checked, and `argument` is its name there.
    """
    export = export or ModuleExport()
    if not is_module(source) and (export.example_inputs is not None or export.dynamic_axes):
        raise NetconvError("example_inputs and dynamic_axes go with a PyTorch module. Any other source has its own.")
    if isinstance(source, str | os.PathLike):
        yield SourceFile(Path(source))
        return
    source = getattr(source, "model_proto", source)  # what torch.onnx.export returns
    folder = tempfile.TemporaryDirectory(prefix="netconv-")
    path = Path(folder.name, NAME).resolve()
    example = None
    if is_module(source):
        example = _write_module(source, export, path)
    elif is_program(source):
        export_program(source, path)
    elif isinstance(source, onnx.ModelProto):
        _write_proto(source, path)
    else:
        expected = "text or a path or a ModelProto or a PyTorch module"
        raise NetconvError(f"{argument} must be {expected}, and not this {type(source).__name__}.")
    try:
        yield SourceFile(path, folder, example)
    except NetconvError as error:
        raise type(error)(str(error).replace(str(path), f"The {type(source).__name__}")) from error


def _write_module(module: Any, export: ModuleExport, path: Path) -> Any:
    if export.example_inputs is None:
        raise NetconvError(
            "A PyTorch module must be exported first, which takes example inputs. "
            "Give those to convert or Trainer, as in netconv.convert(module, example_inputs=(x,))."
        )
    require_exporter()
    from netconv.formats.pytorch.capturing import export_module

    axes = export.dynamic_axes or {}
    return export_module(module, export.example_inputs, axes, path, for_training=export.for_training)


def _write_proto(proto: onnx.ModelProto, path: Path) -> None:
    if any(onnx.external_data_helper.uses_external_data(tensor) for tensor in stored_tensors(proto)):
        raise NetconvError("The ModelProto's weights lie in files that it cannot find. Give the model's path instead.")
    try:
        path.write_bytes(proto.SerializeToString())
    except (EncodeError, OSError) as error:
        raise NetconvError(f"The ModelProto cannot be stored: {error}. Save it yourself, and give its path.") from error
