"""Translates an exported program into ONNX, and adds what PyTorch's exporter loses on the way."""

import itertools
import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import opset18

from netconv.base.errors import UnsupportedError
from netconv.formats.protos.structure import nested_graphs
from netconv.formats.training_metadata import FIXED_WEIGHTS, TRAINED_WEIGHTS, UNTRAINABLE
from netconv.ir.names import Names

BATCH = "batch"


@dataclass(frozen=True)
class Interface:
    """The names that the model is to have, and its metadata. By default the names are the program's."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)


def translate(program: Any, path: Path, interface: Interface) -> Any:
    """Writes the program as ONNX, and returns it as the exporter has decomposed it. It changes `program`."""
    _detach_results_of_no_grad(program)
    splits = dict.fromkeys((torch.ops.aten.split.Tensor, torch.ops.aten.split_with_sizes.default), _split)
    # The exporter's optimizer would fold BatchNorm, and merge equal weights.
    exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False, custom_translation_table=splits)
    exported.save(path, external_data=True)
    proto = onnx.load(path, load_external_data=False)
    graph = proto.graph
    changed = set(exported.exported_program.graph_signature.buffers_to_mutate.values())
    statistics = _restore_training_mode(graph, changed)
    _separate_outputs(graph)
    _name_tensors(graph, interface, _ties(program))
    _name_axes(graph, interface.axes)
    stored = {tensor.name for tensor in graph.initializer}
    if states := sorted(stored & changed - statistics):
        raise UnsupportedError(
            f"Each call changes the buffer {states[0]!r}, and a model's weights stay as they are. "
            "Let the module take it as an input, and return its next value."
        )
    trained = stored & {name for name, weight in program.named_parameters() if weight.requires_grad} | statistics
    records = {
        TRAINED_WEIGHTS: sorted(trained),
        FIXED_WEIGHTS: sorted(stored - trained),
        UNTRAINABLE: list(_untrainable(program)),
    }
    metadata = {key: json.dumps(value) for key, value in records.items()}
    onnx.helper.set_model_props(proto, metadata | dict(interface.metadata))
    path.write_bytes(proto.SerializeToString())
    return exported.exported_program


def _split(x: Any, sizes: Any, dim: int = 0) -> Any:
    """Slices where it can. The exporter's own sequence would make the host wait, and has no gradient."""
    if isinstance(sizes, int) and isinstance(extent := x.shape[dim], int) and extent:
        sizes = [sizes] * -(-extent // sizes)
    if not isinstance(sizes, Sequence) or not all(isinstance(size, int) for size in sizes):
        return opset18.SplitToSequence(x, sizes, axis=dim)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [opset18.Slice(x, [start], [end], [dim]) for start, end in bounds]  # type: ignore[type-var]


def _detach_results_of_no_grad(program: Any) -> None:
    """The exporter forgets a `torch.no_grad()` block, but records a `detach`."""
    graph = program.graph
    for block in graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_set_grad_enabled):
        for result in () if block.args[0] else list(block.users):
            if result.target is operator.getitem and torch.is_tensor(result.meta.get("val")):
                with graph.inserting_before(result):  # the result keeps its name, which the signature may list
                    picked = graph.node_copy(result)
                result.target = torch.ops.aten.detach.default
                result.args = (picked,)
    program.graph_module.recompile()


def _restore_training_mode(graph: onnx.GraphProto, changed: set[str]) -> set[str]:
    """Marks the layers that the exporter writes in inference form. Returns the running statistics that they update."""
    copied = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    statistics: set[str] = set()
    switches = []
    for node in graph.node:
        if node.op_type == "BatchNormalization":
            while node.input[3] in copied and node.input[4] in copied:  # a layer that is called again
                node.input[3:] = [copied[name] for name in node.input[3:]]
            if node.input[3] in changed:
                statistics.update(node.input[3:])
                kept = [attribute for attribute in node.attribute if attribute.name != "training_mode"]
                node.ClearField("attribute")
                node.attribute.extend([*kept, onnx.helper.make_attribute("training_mode", 1)])
        elif node.op_type == "Dropout" and any("scaled_dot_product" in note.value for note in node.metadata_props):
            switches.append(onnx.numpy_helper.from_array(np.array(True), f"{node.name}.training_mode"))
            node.input[2:] = [switches[-1].name]
    graph.initializer.extend(switches)
    return statistics


def _separate_outputs(graph: onnx.GraphProto) -> None:
    """Gives a tensor of its own to each output that is also an input, a weight or an earlier output."""
    computed = {name for node in graph.node for name in node.output}
    for position, info in enumerate(graph.output):
        if info.name not in computed:
            name = f"{info.name}.output_{position}"
            graph.node.append(onnx.helper.make_node("Identity", [info.name], [name], f"node_{name}"))
            info.name = name
        computed.discard(info.name)


def _ties(program: Any) -> dict[str, str]:
    """Maps each further name of a tied weight to its first, which is the one that `named_parameters` gives."""
    firsts: dict[object, str] = {}
    places = {name: (w.data_ptr(), w.shape, w.stride()) for name, w in program.named_parameters() if w.numel()}
    return {name: first for name, place in places.items() if (first := firsts.setdefault(place, name)) != name}


def _name_tensors(graph: onnx.GraphProto, interface: Interface, ties: Mapping[str, str]) -> None:
    graphs = list(nested_graphs(graph))
    holders = [holder for each in graphs for side in (each.input, each.output, each.initializer) for holder in side]
    holders += [info for each in graphs for info in each.value_info]
    lists = [names for each in graphs for node in each.node for names in (node.input, node.output)]
    weights = {ties.get(tensor.name, tensor.name) for tensor in graph.initializer}
    ports = Names(weights)
    renamed = dict(ties)
    for infos, names in ((graph.input, interface.inputs), (graph.output, interface.outputs)):
        renamed |= {info.name: ports.fresh(name) for info, name in zip(infos, names, strict=False)}
    present = {holder.name for holder in holders}.union(*lists)
    free = Names([*present, *renamed.values()])
    renamed |= {name: free.fresh(name) for name in sorted(present & {*renamed.values()} - weights - renamed.keys())}
    for holder in holders:
        holder.name = renamed.get(holder.name, holder.name)
    for tensors in lists:
        tensors[:] = [renamed.get(name, name) for name in tensors]
    distinct = list({tensor.name: tensor for tensor in graph.initializer}.values())
    graph.ClearField("initializer")
    graph.initializer.extend(distinct)


def _name_axes(graph: onnx.GraphProto, axes: Mapping[str, Mapping[int, str]]) -> None:
    """Replaces PyTorch's symbols, such as `s77`, by the given names. The first one on a first axis is the batch."""
    sizes = {info.name: info.type.tensor_type.shape.dim for info in graph.input}
    names = {dims[0].dim_param: BATCH for dims in [d for d in sizes.values() if d and d[0].dim_param][:1]}
    for name, dims in sizes.items():
        names |= {dims[axis].dim_param: label for axis, label in axes.get(name, {}).items()}
    for info in (*graph.input, *graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param and dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]


def _untrainable(program: Any) -> Iterator[str]:
    for name, weight in program.named_parameters():
        if weight.requires_grad and weight.dtype != torch.float32:
            yield f"{name!r} in {weight.dtype}. Call float() on the module"
    for node in program.graph.nodes:
        if node.target is torch.ops.aten.embedding_renorm_.default:
            yield "the max_norm of an embedding"
        elif node.target is torch.ops.aten.embedding.default and any(node.args[3:4]):
            yield "the scale_grad_by_freq of an embedding"
        elif node.target is torch.ops.aten.instance_norm.default and node.args[3] is not None and node.args[5]:
            yield "the running statistics of an InstanceNorm"
