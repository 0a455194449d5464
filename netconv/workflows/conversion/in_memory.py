"""Gives a source in memory a temporary file, since the references and `blame` read the source again."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from netconv.base.errors import NetconvError
from netconv.formats.protos.structure import stored_tensors
from netconv.ir.graph import Model

SourceLike = str | os.PathLike[str] | onnx.ModelProto
NAME = "model.onnx"


def from_source(source: SourceLike, read: Callable[[Path], Model], argument: str = "source") -> Model:
    """Calls `read` with the source's path. A temporary file lasts as long as the model and its copies.

    This is where a public function's source is checked, and `argument` is its name there.
    """
    source = getattr(source, "model_proto", source)  # what torch.onnx.export returns
    if hasattr(source, "state_dict"):
        raise NetconvError("A PyTorch module must be exported first. Give what torch.onnx.export returns or writes.")
    if isinstance(source, str | os.PathLike):
        return read(Path(source))
    if not isinstance(source, onnx.ModelProto):
        raise NetconvError(f"{argument} must be text or a path or a ModelProto, and not this {type(source).__name__}.")
    if any(onnx.external_data_helper.uses_external_data(tensor) for tensor in stored_tensors(source)):
        raise NetconvError("The ModelProto's weights lie in files that it cannot find. Give the model's path instead.")
    folder = tempfile.TemporaryDirectory(prefix="netconv-")
    path = Path(folder.name, NAME).resolve()
    try:
        path.write_bytes(source.SerializeToString())
        model = read(path)
    except (EncodeError, OSError) as error:
        raise NetconvError(f"The ModelProto cannot be stored: {error}. Save it yourself, and give its path.") from error
    except NetconvError as error:
        raise type(error)(str(error).replace(str(path), "The ModelProto")) from error
    if model.source:
        model.source = replace(model.source, keeper=folder)
    return model
