"""Copies the layers of branches, and of loops' first iterations, into the main graph, to expose their values."""

import copy
from collections.abc import Collection, Iterator

import numpy as np
import onnx

from netconv.peers.onnx_edits import nested_nodes, subgraphs, tensor_names


def open_bodies(graph: onnx.GraphProto, wanted: Collection[str]) -> None:
    """Copies out each body that computes a wanted tensor. No two subgraphs may share a name.

    The branch or loop stays too, with other names inside.
    """
    position = 0
    while position < len(graph.node):
        node = graph.node[position]
        opened = []
        for body in subgraphs(node):
            holds = any(name in wanted for inner in nested_nodes(body.node) for name in inner.output)
            if holds and (node.op_type in ("If", "Loop", "Scan") or len(node.input) == 1):
                opened += [*_first_arguments(node, body), *copy.deepcopy(list(body.node))]
                graph.initializer.extend(body.initializer)
                _rename(body, f" in {node.output[0]}")
        for inner in reversed(opened):
            graph.node.insert(position + 1, inner)
        position += 1


def _constant(name: str, value: object) -> onnx.NodeProto:
    return onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.asarray(value)))


def _first_arguments(node: onnx.NodeProto, body: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes that give a body's parameters their values in the first iteration."""
    options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if a.type != a.GRAPH}
    first_scanned = len(node.input) - options.get("num_scan_inputs", 0)
    for position, (given, info) in enumerate(zip(node.input, body.input, strict=False)):
        index = f"{info.name} at"
        scanned = position - first_scanned
        if node.op_type == "Loop" and position < 2:
            shape = [1] * len(info.type.tensor_type.shape.dim)
            yield _constant(info.name, np.full(shape, np.int64(0) if position == 0 else True))  # counter, condition
        elif node.op_type == "SequenceMap":
            yield from (_constant(index, 0), onnx.helper.make_node("SequenceAt", [given, index], [info.name]))
        elif scanned >= 0:
            zeros = [0] * len(node.input)
            yield _constant(index, -options.get("scan_input_directions", zeros)[scanned])
            axis = options.get("scan_input_axes", zeros)[scanned]
            yield onnx.helper.make_node("Gather", [given, index], [info.name], axis=axis)
        else:
            yield onnx.helper.make_node("Identity", [given], [info.name])


def _rename(body: onnx.GraphProto, suffix: str) -> None:
    nodes = list(nested_nodes(body.node))
    graphs = [body, *(graph for node in nodes for graph in subgraphs(node))]
    names = {name: name + suffix for graph in graphs for name in tensor_names(graph) if name}
    for node in nodes:
        node.name = ""
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    for info in (info for graph in graphs for info in (*graph.input, *graph.output, *graph.initializer)):
        info.name = names.get(info.name, info.name)
