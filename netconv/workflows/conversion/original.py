"""Finds the source behind a converted model, and prepares it for other engines."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import onnx

from netconv.analysis.signature import fits
from netconv.base.errors import NetconvError, suggestion
from netconv.formats.files import blaming, sha256_of
from netconv.formats.onnx.importing import read_source
from netconv.formats.onnx.message import to_onnx
from netconv.formats.opening import kind_of, open_source, source_files
from netconv.ir.graph import Model
from netconv.ir.types import Array, Dimensions, TensorType
from netconv.peers.onnx_edits import leave_training_mode, repeated_names, select_outputs, tensor_names
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import apply_options

log = logging.getLogger(__name__)


def recorded_source(model: Model) -> Path:
    if model.source is None:
        raise NetconvError("The model records no source. Give the ONNX file with --onnx.")
    path = model.source.path
    if not path.is_file():
        raise NetconvError(f"The source {path} has moved or is gone. Give its place with --onnx.")
    with blaming(path):
        if sha256_of(source_files(path)) != model.source.sha256:
            log.warning(f"The source {path} has changed since the model was converted.")
    return path


def source_for(
    path: Path,
    outputs: Sequence[str],
    inputs: Mapping[str, Array] | None = None,
    *,
    inside: Collection[str] = (),
    may_invent_weights: bool = False,
    notify: Callable[[str], None] = log.warning,
) -> onnx.ModelProto:
    """Reads the source for another engine, unchanged except that its outputs are `outputs`.

    `inside` are further tensors that it must have under the model's names, in any scope. If the file itself cannot be
    used, netconv's unoptimized import takes its place, with a notice.
    """
    with blaming(path):
        proto = open_source(path, with_weights=True, may_invent_weights=may_invent_weights)
    if kind_of(path) == "dlprim":
        notify(f"No other engine reads {path}, so netconv's own translation into ONNX stands for it.")
    declared = {info.name: _declared_shape(info) for info in proto.graph.input}
    shapes = {name: list(array.shape) for name, array in (inputs or {}).items() if name in declared}
    if not all(fits(shape, declared[name]) for name, shape in shapes.items()):
        reason = "its batch is fixed at another size"
    elif (inside and proto.functions) or not tensor_names(proto.graph).issuperset(outputs):
        reason = "the tensors to compare lie inside its functions or operators"
        shapes = {}
    elif inside and _has_other_names(proto, inside):
        reason = "its subgraphs give one name to several tensors"
        shapes = {}
    else:
        select_outputs(proto.graph, outputs)
        if leave_training_mode(proto):
            notify(f"{path} was exported in training mode, so the reference is its inference form.")
        return proto
    imported = read_source(path, may_invent_weights=may_invent_weights)
    known = {tensor.name for tensor in imported.tensors()}
    if missing := [name for name in outputs if name not in known]:
        raise NetconvError(f"{path} has no tensor {missing[0]!r} to compare with.{suggestion(missing[0], known)}")
    notify(f"Part of the comparison uses netconv's own unoptimized import of {path}, as {reason}.")
    return to_onnx(apply_options(imported, ConvertOptions(outputs=list(outputs), input_shape=shapes, passes=[])))


def _has_other_names(proto: onnx.ModelProto, names: Collection[str]) -> bool:
    """Returns whether the import has renamed any of these tensors, as it does when several have one name."""
    repeated = repeated_names(proto)
    return any(name in repeated or name.rpartition("_")[0] in repeated for name in names)


def _declared_shape(info: onnx.ValueInfoProto) -> Dimensions | None:
    shape = TensorType.from_proto(info.type).shape
    return shape and tuple(dim or None for dim in shape)
