"""Finds the ONNX file behind a converted model."""

import logging
from pathlib import Path

from netconv.formats.files import blaming
from netconv.formats.onnx_source import open_onnx, source_digest
from netconv.model.errors import NetconvError
from netconv.model.graph import Model

log = logging.getLogger(__name__)


def recorded_source(model: Model) -> Path:
    if model.source is None:
        raise NetconvError("The model records no source. Give the ONNX file with --onnx.")
    path = model.source.path
    if not path.is_file():
        raise NetconvError(f"The source {path} has moved or is gone. Give its place with --onnx.")
    with blaming(path):
        if source_digest(path, open_onnx(path)) != model.source.sha256:
            log.warning(f"The source {path} has changed since the model was converted.")
    return path
