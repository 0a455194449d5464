"""Measures an ONNX model, and finds its tensors, without changing it."""

from collections.abc import Iterable, Iterator
from functools import cache

import onnx

from netconv.base.limits import check_layers, check_nesting


def _graphs(attribute: onnx.AttributeProto) -> Iterable[onnx.GraphProto]:
    return [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and all that lie inside it."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in _graphs(attribute):
            yield from nested_graphs(inner)


def check_extent(proto: onnx.ModelProto) -> None:
    """Counts the layers that inlining would give, without making them."""
    functions = {(function.domain, function.name, function.overload): function for function in proto.functions}

    @cache
    def in_function(key: tuple[str, str, str], depth: int) -> int:
        return count(functions[key].node, depth)

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            total += max(1, in_function(key, depth + 1)) if key in functions else 1
            total += sum(count(graph.node, depth + 1) for given in node.attribute for graph in _graphs(given))
            check_layers(total)
        return total

    count(proto.graph.node, 0)


def stored_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The weights, and the tensors in attributes, subgraphs and functions."""

    def in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        yield from in_attributes(attribute for node in graph.node for attribute in node.attribute)

    def in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in attributes:
            if attribute.type == attribute.TENSOR:
                yield attribute.t
            elif attribute.type == attribute.SPARSE_TENSOR:
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            for graph in _graphs(attribute):
                yield from in_graph(graph)

    yield from in_graph(proto.graph)
    for function in proto.functions:
        yield from in_attributes(function.attribute_proto)
        yield from in_attributes(attribute for node in function.node for attribute in node.attribute)
