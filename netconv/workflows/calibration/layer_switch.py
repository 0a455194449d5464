"""Runs a model with a choice of its layers in a lossy form, to measure the harm that each does."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx
from onnx import helper

from netconv.data.folders import Batch
from netconv.ir.graph import Model, producer
from netconv.ir.node import Constant, Node
from netconv.ir.operation import Operation
from netconv.ir.types import Array
from netconv.workflows.calibration.reference import float_graph, runner_of

_PREFIX = "lossy form/"


class LayerSwitch:
    """Runs the float model with any of its layers as `lossy` has them. One session serves all trials.

    In it, each of `layers` is an If with its two forms. `lossy` must have these layers, and their float inputs, under
    the same names.
    """

    def __init__(self, model: Model, lossy: Model, layers: Sequence[str], outputs: Sequence[str]) -> None:
        proto, weights = float_graph(model)
        writers = {tensor.name: node for node in lossy.graph.nodes for tensor in node.outputs}
        computed = {tensor.name for tensor in model.tensors() if not isinstance(tensor, Constant)}
        self._switches = {name: f"{_PREFIX}{number}" for number, name in enumerate(layers)}
        for node in proto.graph.node:
            if switch := self._switches.get(node.name):
                form, constants = _lossy_form(writers[node.output[0]], computed, f"{switch}/", lossy.opset)
                proto.graph.input.append(helper.make_tensor_value_info(switch, onnx.TensorProto.BOOL, []))
                proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in constants.items())
                result, node.output[0] = node.output[0], f"{switch}/exact"
                branches = {"then_branch": _branch(form), "else_branch": _branch([node])}
                node.CopyFrom(helper.make_node("If", [switch], [result], switch, **branches))
        self._run = runner_of(proto, weights, outputs)

    def run(self, batch: Batch, chosen: Collection[str] = ()) -> list[Array]:
        """Runs with the chosen layers in their lossy form."""
        return self._run(batch | {switch: np.array(name in chosen) for name, switch in self._switches.items()})


def _branch(nodes: Sequence[onnx.NodeProto]) -> onnx.GraphProto:
    result = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    return helper.make_graph(nodes, nodes[-1].output[0], [], [result])


def _lossy_form(
    layer: Node, computed: set[str], prefix: str, opset: int
) -> tuple[list[onnx.NodeProto], dict[str, Array]]:
    """Returns the layer after the new nodes that feed it, and their constants, all under names of their own."""

    def with_feeders(node: Node) -> Iterator[Node]:
        for tensor in node.inputs:
            if tensor.name not in computed and (writer := producer(tensor)):
                yield from with_feeders(writer)
        yield node

    nodes = list(dict.fromkeys(with_feeders(layer)))
    protos = []
    for operation in map(Operation.of, nodes):
        operation.inputs = [name if name in computed or not name else prefix + name for name in operation.inputs]
        operation.outputs = [prefix + name for name in operation.outputs]
        protos.append(operation.to_proto(opset))
    read = itertools.chain.from_iterable(node.inputs for node in nodes)
    return protos, {prefix + tensor.name: tensor.values for tensor in read if isinstance(tensor, Constant)}
