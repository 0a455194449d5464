"""Model to JSON document, and back."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from netconv.formats.hdf5 import dataset_name
from netconv.formats.native.attributes import decode_operation, encode_options
from netconv.formats.native.schema import VERSION, Document, LayerEntry, TensorEntry
from netconv.formats.writing.companions import recorded_name
from netconv.model.assembly import assemble
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.inference import infer_types, output_type
from netconv.model.operation import Operation
from netconv.model.records import Decision, Source, SourceLayer
from netconv.model.types import Array, TensorType


def to_document(model: Model, weights: Mapping[str, str], path: Path) -> dict[str, Any]:
    document: dict[str, Any] = {"format": "netconv", "version": VERSION, "opset": model.opset, "weights": weights}
    if source := model.source:
        document["source"] = {
            "file": recorded_name(source.path, path),
            "sha256": source.sha256,
            "options": source.options,
        }
    return document | {
        **signature_entries(model),
        "layers": [_layer_entry(model, group) for group in model.layers()],
        "constants": [
            {"name": name, "dtype": values.dtype.name, "shape": list(values.shape), "dataset": dataset_name(name)}
            for name, values in model.constants().items()
        ],
        "decisions": [decision.as_json() for decision in model.decisions],
        "source_layers": [
            {"name": layer.name, "type": layer.type} | _filled(tensors=list(layer.tensors), modules=list(layer.modules))
            for layer in model.source_layers.values()
        ],
        **_filled(metadata=model.metadata),
    }


def _filled(**entries: Any) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value}


def signature_entries(model: Model) -> dict[str, Any]:
    return {
        "inputs": [_tensor_entry(tensor.name, TensorType.of(tensor)) for tensor in model.graph.inputs],
        "outputs": [_tensor_entry(tensor.name, output_type(model, tensor)) for tensor in model.graph.outputs],
    }


def _tensor_entry(name: str, kind: TensorType) -> dict[str, Any]:
    return {"name": name, "dtype": str(kind.dtype), "shape": None if kind.shape is None else list(kind.shape)}


def _operation_entry(model: Model, node: gs.Node) -> dict[str, Any]:
    operation = Operation.of(node)
    entry = {"name": node.name, "type": node.op, "inputs": operation.inputs, "outputs": operation.outputs}
    return entry | _filled(options=encode_options(node.attrs), folded=model.folded.get(node.name))


def _layer_entry(model: Model, group: list[gs.Node]) -> dict[str, Any]:
    head, *members = group
    entry = _operation_entry(model, head) | _filled(fused=[_operation_entry(model, node) for node in members])
    if head.op == "Concat":
        copied = model.placement.copied.get(head.name)
        entry |= {"in_place": False} if copied is None else {"in_place": True, "copied": copied}
    return entry


def from_document(document: Document, constants: Mapping[str, Array], folder: Path) -> Model:
    entries = [entry for layer in document.layers for entry in (layer, *layer.fused)]
    operations = [decode_operation(entry, document.opset) for entry in entries]
    graph = assemble(document.opset, _types(document.inputs), _types(document.outputs), constants, operations)
    source = document.source
    model = Model(
        graph,
        source_layers={
            e.name: SourceLayer(e.name, e.type, tuple(e.tensors), tuple(e.modules)) for e in document.source_layers
        },
        folded={entry.name: entry.folded for entry in entries if entry.folded},
        decisions=[Decision(e.pass_name, tuple(e.layers), e.outcome, e.reason) for e in document.decisions],
        source=Source(Path(os.path.normpath(folder / source.file)), source.sha256, source.options) if source else None,
        metadata=document.metadata,
        declared=_types(document.outputs),
    )
    for entry in entries:
        model.source_layers.setdefault(entry.name, SourceLayer(entry.name, entry.type))
    _infer_outputs(model)
    nodes = {node.name: node for node in graph.nodes}
    for layer in document.layers:
        _restore_group(model, [nodes[entry.name] for entry in (layer, *layer.fused)])
    model.tidy()
    layers = {layer.name: layer for layer in document.layers}
    for head, *_ in model.layers():
        _restore_placement(model, head, layers[head.name])
    return model


def _types(entries: list[TensorEntry]) -> dict[str, TensorType]:
    return {e.name: TensorType(np.dtype(e.dtype), None if e.shape is None else tuple(e.shape)) for e in entries}


def _infer_outputs(model: Model) -> None:
    infer_types(model)
    for tensor in model.graph.outputs:
        kind = model.declared[tensor.name]
        sizes = zip(kind.shape or (), tensor.shape or (), strict=False)
        differs = any(isinstance(ours, int) and isinstance(theirs, int) and ours != theirs for ours, theirs in sizes)
        ranks = {len(shape) for shape in (kind.shape, tensor.shape) if shape is not None}
        if tensor.dtype != kind.dtype or differs or len(ranks) > 1:
            raise NetconvError(f'The layers make {tensor.name!r} {TensorType.of(tensor)}, and "outputs" says {kind}.')


def _restore_group(model: Model, group: list[gs.Node]) -> None:
    for position, node in enumerate(group[:-1]):
        for tensor in filter(lambda output: output.name, node.outputs):
            problem = model.escape(tensor, group[position + 1 :])
            if problem or not tensor.outputs:
                raise NetconvError(
                    f"Layer {group[0].name!r} cannot be fused with {group[position + 1].name!r}: "
                    f"{problem or f'nothing in the group reads {tensor.name!r}'}. "
                    'Move that layer out of "fused", into "layers".'
                )
    if len(group) > 1:
        model.fuse(group[0], group[1:])


def _restore_placement(model: Model, node: gs.Node, entry: LayerEntry) -> None:
    if not entry.in_place:
        return
    if node.op != "Concat" or entry.fused:
        raise NetconvError(f'Layer {node.name!r}: only a Concat with nothing fused can be "in_place".')
    if any(position >= len(node.inputs) for position in entry.copied):
        raise NetconvError(f'Layer {node.name!r}: "copied" must hold positions below {len(node.inputs)}.')
    excluded = dict.fromkeys(entry.copied, "the file says so")
    proposal = model.placement.propose(node, excluded)
    for position, why in proposal.copied.items():
        if position not in excluded:
            raise NetconvError(
                f"Layer {node.name!r} cannot have its input {position} in place: {why}. "
                f'Add {position} to "copied", or set "in_place" to false.'
            )
    model.placement.accept(node, proposal)
