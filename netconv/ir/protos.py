"""ONNX's nodes as operations, with the bodies of functions filled in."""

from collections.abc import Iterable, Mapping

import onnx

from netconv.ir.operation import Operation, Subgraph, op_name
from netconv.ir.schemas import attribute_value
from netconv.ir.types import TensorType

Arguments = Mapping[str, onnx.AttributeProto]


def attributes_of(node: onnx.NodeProto, arguments: Arguments) -> dict[str, onnx.AttributeProto]:
    """Returns a node's attributes.

    In a function's body, one may refer to the call's, and is left out if the call has none.
    """
    return {
        attribute.name: arguments[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
        for attribute in node.attribute
        if not attribute.ref_attr_name or attribute.ref_attr_name in arguments
    }


def operations_of(nodes: Iterable[onnx.NodeProto], arguments: Arguments) -> list[Operation]:
    """Converts nodes to operations. Their subgraphs read outer tensors by name, and capture none."""
    return [
        Operation(
            node.name,
            op_name(node.domain, node.op_type),
            list(node.input),
            list(node.output),
            {
                name: _subgraph(given.g, arguments) if given.type == given.GRAPH else attribute_value(given)
                for name, given in attributes_of(node, arguments).items()
            },
        )
        for node in nodes
    ]


def _subgraph(graph: onnx.GraphProto, arguments: Arguments) -> Subgraph:
    constants = [
        Operation("", "Constant", [], [tensor.name], {"value": onnx.numpy_helper.to_array(tensor)})
        for tensor in graph.initializer
    ]
    weights = {tensor.name for tensor in graph.initializer}
    return Subgraph(
        constants + operations_of(graph.node, arguments),
        [info.name for info in graph.output],
        [info.name for info in graph.input if info.name not in weights],
        declared={info.name: TensorType.from_proto(info.type) for info in (*graph.input, *graph.output)},
    )
