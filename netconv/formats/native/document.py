"""Converts a model to its JSON document, and back."""

import os
from collections.abc import Mapping
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.formats.native.attributes import Decoder, Encoder, Json, decode_types, encode_type, filled
from netconv.formats.native.hdf5 import dataset_name
from netconv.formats.native.progress import TrainingProgress
from netconv.formats.native.schema import Document, LayerEntry
from netconv.formats.writing.companions import recorded_name
from netconv.ir.assembly import assemble
from netconv.ir.fusion import Fusion
from netconv.ir.graph import Model
from netconv.ir.half import half_values, store_as_half
from netconv.ir.inference import infer_types, output_type
from netconv.ir.node import Constant, Node, Stored, make_constant, stored_values, unpacked
from netconv.ir.operation import Operation
from netconv.ir.records import Decision, Source, SourceLayer, TrainingState
from netconv.ir.types import STORABLE_TYPES, TensorType, contradict, static_shape, type_name


def to_document(model: Model, weights: Mapping[str, str], path: Path, progress: TrainingProgress | None = None) -> Json:
    """Describes the model in the oldest format version that can hold it. With `progress`, it is a checkpoint."""
    encoder = Encoder(model.opset, model.folded)
    document: Json = {"format": "netconv", "version": 1, "opset": model.opset, "weights": weights}
    if (source := model.source) and not source.keeper:
        document["source"] = {
            "file": recorded_name(source.path, path),
            "sha256": source.sha256,
            "options": source.options,
        }
    half = {tensor.name for tensor in model.tensors() if half_values(tensor) is not None}
    if half or progress or any(layer.is_float16 for layer in model.source_layers.values()):
        encoder.require_version(3)
    document |= {
        **signature_entries(model),
        "layers": [_layer_entry(model, group, encoder) for group in model.layers()],
        "constants": [_constant_entry(name, values, name in half) for name, values in stored_arrays(model).items()],
        "decisions": [decision.as_json() for decision in model.decisions],
        "source_layers": [
            {"name": layer.name, "type": layer.type}
            | filled(tensors=list(layer.tensors), modules=list(layer.modules), float16=layer.is_float16)
            for layer in model.source_layers.values()
        ],
        **filled(metadata=model.metadata),
    }
    dtypes = {entry["dtype"] for key in ("inputs", "outputs", "constants") for entry in document[key]}
    if model.training_states or not dtypes <= STORABLE_TYPES:
        encoder.require_version(2)
    if encoder.version > 1:
        outputs = {tensor.name for tensor in model.graph.outputs}
        types = [encode_type(name, kind) for name, kind in model.declared.items() if name not in outputs]
        states = [
            {"input": n, "output": own.output} | filled(axes=list(own.axes)) for n, own in model.training_states.items()
        ]
        document |= {"version": encoder.version, **filled(domains=model.domains, types=types, states=states)}
    if progress:
        moments = [_constant_entry(name, values, is_half=False) for name, values in progress.moments.items()]
        document["training"] = vars(progress) | {"moments": moments}
    return document


def stored_arrays(model: Model) -> dict[str, Stored]:
    """Returns the constants as they are stored, and the first value of each state that does not start as zeros."""
    constants = (tensor for tensor in model.tensors() if isinstance(tensor, Constant))
    arrays = {t.name: stored_values(t) if (half := half_values(t)) is None else half for t in constants}
    return arrays | {name: own.initial for name, own in model.training_states.items() if own.initial is not None}


def _constant_entry(name: str, stored: Stored, is_half: bool) -> Json:
    entry = {"name": name, "dtype": type_name(stored.dtype), "shape": list(stored.shape), "dataset": dataset_name(name)}
    return entry | {"dtype": "float32", "stored_as": "float16"} if is_half else entry


def signature_entries(model: Model) -> dict[str, list[Json]]:
    return {
        "inputs": [encode_type(tensor.name, TensorType.of(tensor)) for tensor in model.graph.inputs],
        "outputs": [encode_type(tensor.name, output_type(model, tensor)) for tensor in model.graph.outputs],
    }


def _layer_entry(model: Model, group: list[Node], encoder: Encoder) -> Json:
    entry = encoder.group(list(map(Operation.of, group)))
    if group[0].op == "Concat":
        copied = model.placement.copied.get(group[0].name)
        entry |= {"in_place": False} if copied is None else {"in_place": True, "copied": copied}
    return entry


def from_document(document: Document, constants: Mapping[str, Stored], folder: Path) -> Model:
    decoder = Decoder(document.version, document.opset, document.domains)
    outputs = decode_types(document.outputs)
    groups = [decoder.group(layer) for layer in document.layers]
    operations = [member for group in groups for member in group]
    if untyped := [entry.name for entry in document.inputs if not entry.dtype and not entry.container]:
        raise NetconvError(f'The input {untyped[0]!r} needs a "dtype".')
    initial = {e.input: unpacked(constants[e.input]) for e in document.states if e.input in constants}
    states = {e.input: TrainingState(e.output, initial.get(e.input), tuple(e.axes)) for e in document.states}
    weights = {name: make_constant(name, values) for name, values in constants.items() if name not in states}
    for entry in (entry for entry in document.constants if entry.stored_as):
        if entry.dtype != "float32" or entry.name in states:
            raise NetconvError(f'The constant {entry.name!r}: only float32 weights can have "stored_as".')
        store_as_half(weights[entry.name], unpacked(constants[entry.name]))
    graph = assemble(document.opset, inputs := decode_types(document.inputs), outputs, weights, operations)
    for name, own in states.items():
        is_fixed = name in inputs and static_shape(inputs[name].shape) is not None and own.output in (name, *outputs)
        if not is_fixed or (own.initial is not None and TensorType.of(own.initial) != inputs[name]):
            raise NetconvError(f"The state {name!r} must be an input of a fixed shape, which its value and output fit.")
    source = document.source
    model = Model(
        graph,
        source_layers={
            e.name: SourceLayer(e.name, e.type, tuple(e.tensors), tuple(e.modules), e.float16)
            for e in document.source_layers
        },
        folded=decoder.folded,
        decisions=[Decision(e.pass_name, tuple(e.layers), e.outcome, e.reason) for e in document.decisions],
        source=Source(Path(os.path.normpath(folder / source.file)), source.sha256, source.options) if source else None,
        metadata=document.metadata,
        domains=document.domains,
        training_states=states,
        declared=decode_types(document.types) | outputs,
    )
    for node in graph.nodes:
        if model.source_layer(node) not in model.source_layers:  # it was added by hand
            model.source_layers[node.name] = SourceLayer(node.name, node.op)
    _infer_outputs(model)
    nodes = {node.name: node for node in graph.nodes}
    for group in groups:
        if fusion := group[0].fusion:
            _restore_group(model, [nodes[member.name] for member in group], fusion)
    model.tidy()
    layers = {layer.name: layer for layer in document.layers}
    for head, *_ in model.layers():
        _restore_placement(model, head, layers[head.name])
    return model


def _infer_outputs(model: Model) -> None:
    infer_types(model)
    for tensor in model.graph.outputs:
        if contradict(ours := TensorType.of(tensor), declared := model.declared[tensor.name]):
            raise NetconvError(f'The layers make {tensor.name!r} {ours}, and "outputs" says {declared}.')


def _restore_group(model: Model, group: list[Node], fusion: Fusion) -> None:
    """Refuses a group that cannot be put in order. The runtime checks whether the group can be one kernel."""
    for position, node in enumerate(group[:-1]):
        for tensor in filter(lambda output: output.name, node.outputs):
            problem = model.escape(tensor, group[position + 1 :])
            if problem or not tensor.outputs:
                raise NetconvError(
                    f"Layer {group[0].name!r} cannot be fused with {group[position + 1].name!r}: "
                    f"{problem or f'nothing in the group reads {tensor.name!r}'}. "
                    'Move that layer out of "fused", into "layers".'
                )
    model.fuse(group, fusion)


def _restore_placement(model: Model, node: Node, entry: LayerEntry) -> None:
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
