"""Finds the source behind a converted model, and readies it for other engines."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from netconv.conversion import optimize
from netconv.formats.files import blaming, sha256_of
from netconv.formats.onnx_import import read_source
from netconv.formats.sources import open_source, source_files
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.inference import to_onnx
from netconv.model.signature import fits
from netconv.model.types import Array, TensorType
from netconv.options import ConvertOptions
from netconv.peers.onnx_runtime import prepare_source

log = logging.getLogger(__name__)


def recorded_source(model: Model) -> Path:
    if model.source is None:
        raise NetconvError("The model records no source. Give the ONNX file with --onnx.")
    path = model.source.path
    if not path.is_file():
        raise NetconvError(f"The source {path} has moved or is gone. Give its place with --onnx.")
    with blaming(path):
        proto = open_source(path, with_weights=False, may_invent_weights=True)
        if sha256_of(source_files(path, proto)) != model.source.sha256:
            log.warning(f"The source {path} has changed since the model was converted.")
    return path


def source_for(
    path: Path, outputs: Sequence[str], inputs: Mapping[str, Array], *, may_invent_weights: bool = False
) -> onnx.ModelProto:
    """The source as it is or, if its batch is fixed at another size, re-batched and otherwise unoptimized."""
    proto = prepare_source(path, outputs, may_invent_weights=may_invent_weights)
    declared = {info.name: TensorType.from_proto(info.type).shape for info in proto.graph.input}
    if all(fits(array.shape, declared.get(name)) for name, array in inputs.items()):
        return proto
    shapes = {name: list(array.shape) for name, array in inputs.items() if name in declared}
    options = ConvertOptions(outputs=list(outputs), input_shape=shapes, passes=[])
    return to_onnx(optimize(read_source(path, may_invent_weights=may_invent_weights), options))
