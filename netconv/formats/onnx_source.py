"""Puts an ONNX model in the form that both netconv and the references run."""

from collections.abc import Iterable, Iterator
from functools import cache

import onnx
import onnx.inliner

from netconv.model.assembly import execution_order
from netconv.model.errors import NetconvError, abridged
from netconv.model.limits import check_layers, check_nesting


def default_opset(proto: onnx.ModelProto) -> int | None:
    return next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), None)


def check_extent(proto: onnx.ModelProto) -> None:
    """Counts the layers that inlining would give, without making them."""
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}

    @cache
    def in_function(key: tuple[str, str, str], depth: int) -> int:
        return count(functions[key].node, depth)

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            total += max(1, in_function(key, depth + 1)) if key in functions else 1
            total += sum(count(each.g.node, depth + 1) for each in node.attribute if each.type == each.GRAPH)
            check_layers(total)
        return total

    count(proto.graph.node, 0)


def inner_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """The tensors in attributes and subgraphs."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.TENSOR:
                yield attribute.t
            elif attribute.type == attribute.GRAPH:
                yield from (*attribute.g.initializer, *inner_tensors(attribute.g))


def normalize(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines functions, and leaves the nodes uniquely named and sorted."""
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    name_nodes(proto.graph)
    nodes = proto.graph.node
    order = execution_order([(node.name, names_read(node), node.output) for node in nodes])
    rank = {nodes[index].name: position for position, index in enumerate(order)}
    nodes.sort(key=lambda node: rank[node.name])
    return proto


def names_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the names that its subgraphs read."""
    names = list(node.input)
    for attribute in node.attribute:
        if attribute.type == attribute.GRAPH:
            names += [name for inner in attribute.g.node for name in names_read(inner)]
            names += [output.name for output in attribute.g.output]
    return [name for name in names if name not in node.output or name in node.input]


def name_nodes(graph: onnx.GraphProto) -> None:
    """Names the unnamed, and renames all but the first of the same name."""
    taken = {node.name for node in graph.node}
    seen = {""}
    for index, node in enumerate(graph.node):
        if node.name in seen:
            name = f"{node.name or node.op_type}_{index}"
            while name in taken:
                name += "_"
            node.name = name
            taken.add(name)
        seen.add(node.name)


def to_inference_form(proto: onnx.ModelProto) -> list[str]:
    """Makes BatchNormalization use its running statistics and turns Dropout off. Returns the layers changed."""
    graph = proto.graph
    used = {name for node in graph.node for name in names_read(node)} | {output.name for output in graph.output}
    switches = {tensor.name: tensor for tensor in graph.initializer}
    switches |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant" and n.attribute}
    changed = []
    for node in graph.node:
        if node.op_type == "BatchNormalization":
            modes = [attribute for attribute in node.attribute if attribute.name == "training_mode"]
            if len(node.output) == 1 and not any(mode.i for mode in modes):
                continue
            if statistics := [name for name in node.output[1:] if name and name in used]:
                raise NetconvError(
                    f"Layer {node.name!r} (BatchNormalization): its training outputs {abridged(statistics)} "
                    "are in use. Export the model in eval mode."
                )
            del node.output[1:]
            for mode in modes:
                node.attribute.remove(mode)
            changed.append(node.name)
        elif node.op_type == "Dropout" and len(node.input) > 2:
            switch = switches.get(node.input[2])
            if switch is not None and switch.data_type and onnx.numpy_helper.to_array(switch).any():
                del node.input[2:]
                changed.append(node.name)
    return changed
