"""Finds the ONNX file behind a converted model."""

import logging
from pathlib import Path

from netconv.formats.files import blaming, sha256_of
from netconv.formats.sources import open_source, source_files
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
        proto = open_source(path, with_weights=False, may_invent_weights=True)
        if sha256_of(source_files(path, proto)) != model.source.sha256:
            log.warning(f"The source {path} has changed since the model was converted.")
    return path
