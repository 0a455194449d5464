"""netconv's own format: a JSON plan beside an HDF5 file of weights."""

import json
import os
from pathlib import Path
from typing import Any

import onnx

from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError
from netconv.formats.files import blaming, read_json, refuse_pointer, sha256_of
from netconv.formats.native.document import from_document, stored_arrays, to_document
from netconv.formats.native.hdf5 import read_weights, refuse_locked, write_weights
from netconv.formats.native.progress import TrainingProgress
from netconv.formats.native.schema import VERSION, Document
from netconv.formats.protos.parsing import refuse_other_files
from netconv.formats.writing.companions import recorded_file, recorded_name
from netconv.formats.writing.replacing import replacing
from netconv.formats.writing.spares import spare_name
from netconv.ir.graph import Model
from netconv.ir.node import unpacked


def save(model: Model, path: Path, weights: Path, progress: TrainingProgress | None = None) -> None:
    arrays = {**stored_arrays(model), **(progress.moments if progress else {})}
    with blaming(path), replacing(path) as new_json, replacing(weights, like=path) as new_weights:
        identity = {"file": recorded_name(weights, path), "sha256": write_weights(new_weights, arrays)}
        document = to_document(model, identity, path, progress)
        Document.model_validate(document)
        new_json.write_text(_one_entry_per_line(document), encoding="utf-8", newline="\n")
        for file in (new_weights, new_json) if progress else ():  # a checkpoint cannot be made again after a power cut
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())


def _one_entry_per_line(document: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)

    def section(value: Any) -> str:
        if not isinstance(value, list) or not value:
            return text(value)
        return "[\n" + ",\n".join(f"    {text(entry)}" for entry in value) + "\n  ]"

    return "{\n" + ",\n".join(f"  {text(key)}: {section(value)}" for key, value in document.items()) + "\n}\n"


@checked_call()
def load(path: str | os.PathLike[str]) -> Model:
    """Reads and checks a model that `save` wrote, or that someone has edited since."""
    model, progress = read(Path(path))
    if progress:
        raise NetconvError(
            f"{path} is a checkpoint of a training. netconv.Trainer resumes from it, and its model() gives the model."
        )
    return model


def read(path: Path) -> tuple[Model, TrainingProgress | None]:
    """Reads a model, and the progress of its training if the file is a checkpoint."""
    with blaming(path):
        refuse_other_files(path)
        document = _parse(read_json(path))
        weights = recorded_file(document.weights.file, path)
        if (spare := spare_name(weights, document.weights.sha256)).is_file():
            weights = spare
        if not weights.is_file():
            raise NetconvError(f"its weights {weights} are missing. Keep the two files together.")
        with blaming(weights):
            digest = sha256_of([weights])
        if digest != document.weights.sha256:
            refuse_pointer(weights)
            refuse_locked(weights)
            if document.training:
                raise NetconvError(f"{weights} is damaged, or belongs to another checkpoint.")
            raise NetconvError(f"{weights} is damaged, or belongs to another conversion. Convert the model again.")
        with blaming(weights):
            constants = read_weights(weights, document.constants)
            progress = None
            if entry := document.training:
                moments = {name: unpacked(stored) for name, stored in read_weights(weights, entry.moments).items()}
                progress = TrainingProgress(
                    entry.steps, entry.seed, entry.options, entry.sizes, entry.compiled_for, moments
                )
        model = from_document(document, constants, path.resolve().parent)
    model.read_from = path.resolve(), weights.resolve()
    return model, progress


def _parse(content: Any) -> Document:
    if not isinstance(content, dict) or content.get("format") != "netconv":
        raise NetconvError("it is not a netconv model. Make one with `netconv convert`.")
    if isinstance(content.get("version"), int) and content["version"] > VERSION:
        raise NetconvError(f"its format version {content['version']} is newer than {VERSION}. Upgrade netconv.")
    document = Document.model_validate(content)
    if document.opset > onnx.defs.onnx_opset_version():
        raise NetconvError(f"its opset {document.opset} is newer than the installed onnx package. Upgrade onnx.")
    return document
