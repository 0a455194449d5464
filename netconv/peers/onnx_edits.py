"""The user's ONNX file as a reference, and the few changes that an engine may need.

It shares no code with netconv's import beyond opening the file, or a fault there would pass validation.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx

from netconv.ir.types import Array, TensorType

_OLDEST_IR = 7  # so that initializers need not be inputs


def names_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer names that its subgraphs read."""
    names = list(node.input)
    for graph in subgraphs(node):
        inner = [name for other in graph.node for name in names_read(other)] + [info.name for info in graph.output]
        own = tensor_names(graph)
        names += [name for name in inner if name not in own]
    return names


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output}
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return names | {tensor.name for tensor in (*graph.input, *graph.initializer, *sparse)}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def _all_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for holder in (proto.graph, *proto.functions) for node in nested_nodes(holder.node)]


def all_graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [proto.graph, *(graph for node in _all_nodes(proto) for graph in subgraphs(node))]


def repeated_names(proto: onnx.ModelProto) -> set[str]:
    """The names that several subgraphs give to tensors of their own."""
    counts = Counter(name for graph in all_graphs(proto) for name in tensor_names(graph) if name)
    return {name for name, count in counts.items() if count > 1}


def select_outputs(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Leaves out what these tensors do not need. A graph that already gives them stays as it is."""
    declared = {info.name: info for info in graph.output}
    if list(declared) == list(outputs):
        return
    writers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    wanted = set(outputs)
    kept = set()
    pending = list(outputs)
    while pending:
        if (index := writers.get(pending.pop())) is not None and index not in kept:
            kept.add(index)
            read = list(filter(None, names_read(graph.node[index])))
            wanted.update(read)
            pending += read
    for index in sorted(set(range(len(graph.node))) - kept, reverse=True):
        del graph.node[index]
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name not in wanted:
            del graph.input[index]
    del graph.output[:]
    graph.output.extend(declared.get(name) or onnx.ValueInfoProto(name=name) for name in outputs)


def feed(graph: onnx.GraphProto, values: Mapping[str, Array]) -> dict[str, Array]:
    """Makes the readers of these tensors read new inputs instead. Returns the values by those inputs' names."""
    names = {name: f"{name}:fed" for name in values}
    for node in nested_nodes(graph.node):
        node.input[:] = [names.get(name, name) for name in node.input]
    graph.input.extend(onnx.helper.make_value_info(names[n], TensorType.of(x).to_proto()) for n, x in values.items())
    return {names[name]: array for name, array in values.items()}


def leave_training_mode(proto: onnx.ModelProto) -> bool:
    """Turns off batch statistics and dropout. Returns whether the model was in training mode."""
    nodes = _all_nodes(proto)
    was_training = False
    constants = {tensor.name: tensor for graph in all_graphs(proto) for tensor in graph.initializer}
    constants |= {node.output[0]: a.t for node in nodes if node.op_type == "Constant" for a in node.attribute}
    used = {name for node in nodes for name in node.input} | {i.name for g in all_graphs(proto) for i in g.output}
    for node in nodes:
        modes = [attribute for attribute in node.attribute if attribute.name == "training_mode"]
        switch = constants.get("".join(node.input[2:]))
        gives_statistics = not used.isdisjoint(filter(None, node.output[1:]))
        if (
            node.op_type == "BatchNormalization"
            and (node.output[1:] or any(m.i for m in modes))
            and not gives_statistics
        ):
            del node.output[1:]
            for mode in modes:
                node.attribute.remove(mode)
            was_training = True
        elif node.op_type == "Dropout" and switch and (any(switch.raw_data) or any(switch.int32_data)):
            del node.input[2:]
            was_training = True
    return was_training


def relax(proto: onnx.ModelProto) -> None:
    """Drops what only describes the computation, and what engines refuse if it is stale, repeated or too new."""
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(min(proto.ir_version, max(needed, _OLDEST_IR)), _OLDEST_IR)
    for node in _all_nodes(proto):
        node.name = ""
    for graph in all_graphs(proto):
        del graph.value_info[:]
        for info in graph.output:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
    for dim in (dim for info in proto.graph.input for dim in info.type.tensor_type.shape.dim if dim.dim_value <= 0):
        dim.Clear()
