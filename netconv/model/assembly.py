"""Builds a checked, sorted graph from operations, for every file format."""

import graphlib
import heapq
from collections.abc import Mapping, Sequence

import onnx_graphsurgeon as gs

from netconv.model.errors import NetconvError, abridged, suggestion
from netconv.model.node import Node
from netconv.model.operation import Operation, Subgraph
from netconv.model.types import Array, TensorType


def execution_order(operands: Sequence[tuple[str, Sequence[str], Sequence[str]]]) -> list[int]:
    """Positions of (name, inputs, outputs) triples in an order that can run, as near the given one as can be."""
    producers = {name: index for index, (_, _, outputs) in enumerate(operands) for name in outputs if name}
    sorter = graphlib.TopologicalSorter(
        {
            index: [producers[name] for name in inputs if name in producers]
            for index, (_, inputs, _) in enumerate(operands)
        }
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = abridged(repr(operands[index][0]) for index in error.args[1][1:])
        raise NetconvError(f"The layers {cycle} form a cycle: each needs another's output.") from error
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def assemble(
    opset: int,
    inputs: Mapping[str, TensorType],
    outputs: Mapping[str, TensorType],
    constants: Mapping[str, Array],
    operations: Sequence[Operation],
) -> gs.Graph:
    tensors: dict[str, gs.Tensor] = {name: gs.Constant(name, values) for name, values in constants.items()}

    def define(name: str, kind: TensorType | None, owner: str) -> gs.Variable:
        if not name:
            return gs.Variable.empty()
        if name in tensors:
            raise NetconvError(f"{owner} defines the tensor {name!r}, which is already defined.")
        tensors[name] = gs.Variable(name, kind.dtype, kind.shape) if kind else gs.Variable(name)
        return tensors[name]

    def find(name: str, owner: str) -> gs.Tensor:
        if name and name not in tensors:
            raise NetconvError(f"{owner} names the tensor {name!r}, which nothing defines.{suggestion(name, tensors)}")
        return tensors[name] if name else gs.Variable.empty()

    graph_inputs = [define(name, kind, "The list of inputs") for name, kind in inputs.items()]
    nodes: dict[str, gs.Node] = {}
    for index in execution_order([(each.name, each.inputs, each.outputs) for each in operations]):
        operation = operations[index]
        owner = f"Layer {operation.name!r}"
        if operation.name in nodes:
            raise NetconvError(f"Two layers are named {operation.name!r}. Rename one.")
        operation.check(opset)
        nodes[operation.name] = Node(
            operation.op,
            operation.name,
            dict(operation.attrs),
            [find(name, owner) for name in operation.inputs],
            [define(name, outputs.get(name), owner) for name in operation.outputs],
        )
    graph_outputs = [find(name, "The list of outputs") for name in outputs]
    return gs.Graph(list(nodes.values()), graph_inputs, graph_outputs, opset=opset)


def capture(operation: Operation) -> None:
    """Lists what the subgraphs read from outside, which they name as it is named there, as further inputs."""
    reads = {name: _outer_reads(body) for name, body in sorted(operation.subgraphs.items())}
    outer = list(dict.fromkeys(name for names in reads.values() for name in names))
    operation.inputs = operation.inputs + outer
    for name, names in reads.items():
        operation.attrs[name].captured = [tensor if tensor in names else "" for tensor in outer]


def release(operation: Operation) -> None:
    """Undoes `capture`, so that the subgraphs can be changed."""
    own = operation.own_count
    for body in operation.subgraphs.values():
        outer = {name: given for name, given in zip(body.captured, operation.inputs[own:], strict=True) if name}
        for inner in body.operations:
            inner.inputs = [outer.get(name, name) for name in inner.inputs]
        body.declared = {outer.get(name, name): kind for name, kind in body.declared.items()}
        body.outputs, body.captured = [outer.get(name, name) for name in body.outputs], []
    operation.inputs = operation.inputs[:own]


def _outer_reads(body: Subgraph) -> dict[str, None]:
    defined = {"", *body.parameters, *(name for operation in body.operations for name in operation.outputs)}
    used = [name for operation in body.operations for name in operation.inputs] + body.outputs
    return dict.fromkeys(name for name in used if name not in defined)
