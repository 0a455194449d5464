"""Imports a source as a Model."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import onnx

from netconv.base.errors import NetconvError, UnsupportedError, abridged
from netconv.formats.files import blaming, sha256_of
from netconv.formats.onnx.reading import GraphReader
from netconv.formats.onnx.training_mode import to_inference_form
from netconv.formats.onnx.training_records import training_records
from netconv.formats.opening import kind_of, open_source, source_files
from netconv.formats.training_metadata import TRAINING_METADATA
from netconv.ir.assembly import assemble
from netconv.ir.graph import Model
from netconv.ir.inference import infer_types, known_input
from netconv.ir.names import Names
from netconv.ir.operation import split_op
from netconv.ir.opsets.upgrading import Upgrader
from netconv.ir.records import Source, SourceLayer
from netconv.ir.schemas import FIRST_IR_WITH_DEFAULTS, OLDEST_OPSET, default_opset, schema_of
from netconv.ir.types import TensorType

log = logging.getLogger(__name__)

Mode = Literal["inference", "training"]


def read_source(
    path: Path,
    *,
    may_invent_weights: bool = False,
    mode: Mode = "inference",
    meanwhile: Callable[[Model], Model] = lambda model: model,
) -> Model:
    """Imports a source. `meanwhile` works on the model while another core hashes its files."""
    with ThreadPoolExecutor(1) as pool:
        with blaming(path):
            proto = open_source(path, with_weights=False, may_invent_weights=may_invent_weights)
            files = source_files(path, proto)
            digest = pool.submit(sha256_of, files)
            model = from_proto(proto, files[0].parent, mode=mode)
        if may_invent_weights and len(files) == 1 and kind_of(path) == "dlprim":
            log.warning(f"{path} has no weights beside it, so random ones are used.")
        del proto  # it may hold a copy of the weights
        model = meanwhile(model)
        with blaming(path):
            named = path.parent.resolve() / path.name  # a link is not resolved, since its data lies beside it
            model.source, model.read_from = Source(named, digest.result()), tuple(files)
    return model


def from_proto(proto: onnx.ModelProto, folder: Path, *, mode: Mode = "inference") -> Model:
    """Imports an ONNX message, whose external data lies in `folder`."""
    reader = GraphReader(proto, folder)
    opset = max(OLDEST_OPSET, default_opset(proto) or 0, *reader.opsets.values())
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"its opset {opset} is newer than the installed onnx package. Upgrade onnx.")
    constants = reader.constants
    inputs = {info.name: _input_type(info) for info in proto.graph.input if not reader.is_weight(info.name)}
    outputs = {info.name: TensorType.from_proto(info.type) for info in proto.graph.output}
    defaults = [repr(info.name) for info in proto.graph.input if reader.is_weight(info.name)]
    if defaults and proto.ir_version >= FIRST_IR_WITH_DEFAULTS:
        log.warning(
            f"Inputs that have an initializer become weights, and can no longer be fed: {abridged(defaults, 3)}. "
            "To keep one as an input, remove its initializer from the source."
        )
    records = training_records(proto, reader.operations, constants) if mode == "training" else {}
    trained = to_inference_form(reader.operations, list(outputs), {} if mode == "training" else constants)
    if trained and mode == "inference":
        log.warning(
            f"The model was exported in training mode ({abridged(trained, 3)}). It is converted for inference: "
            "running statistics and no dropout. Such an export also moves the running statistics."
        )
    types = inputs | {name: TensorType.of(weights) for name, weights in reader.packed.items()}
    upgrader = Upgrader(opset, reader.opsets, constants, Names([*types, *constants], reader.operations))
    operations = upgrader.upgrade(reader.operations, {name: known_input(name, kind) for name, kind in types.items()})
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if mode == "inference":
        metadata = {key: value for key, value in metadata.items() if key not in TRAINING_METADATA}
    else:
        metadata = records | metadata
    graph = assemble(opset, inputs, outputs, {**constants, **reader.packed}, operations)
    model = Model(graph, metadata=metadata, declared=dict(outputs))
    model.source_opset = default_opset(proto)
    versions = {entry.domain: entry.version for holder in (*proto.functions, proto) for entry in holder.opset_import}
    for operation in model.operations():
        name, (domain, op_type) = operation.name, split_op(operation.op)
        model.source_layers[name] = reader.source_layers.get(name) or SourceLayer(name, op_type)
        if domain:
            model.domains[domain] = versions.get(domain, 1)
        if schema_of(operation.op, opset) is None:
            known = (tensor for tensor in operation.outputs if tensor in reader.declared and tensor not in outputs)
            model.declared |= {tensor: replace(reader.declared[tensor], shape=None) for tensor in known}
    infer_types(model)
    return model


def _input_type(info: onnx.ValueInfoProto) -> TensorType:
    kind = TensorType.from_proto(info.type)
    if kind.dtype is None and not kind.container:
        raise NetconvError(f"its input {info.name!r} has no type. Export the model again.")
    # Some exporters write 0 for a dynamic size.
    return replace(kind, shape=kind.shape and tuple(dim or None for dim in kind.shape))
