"""Builds a checked, sorted graph from operations, for every file format."""

import graphlib
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace

from netconv.base.errors import NetconvError, abridged, suggestion
from netconv.ir.node import Constant, Graph, Node, Stored, Tensor, Variable, make_constant
from netconv.ir.operation import Operation, Subgraph
from netconv.ir.types import TensorType, labelled


def execution_order(operands: Sequence[tuple[str, Sequence[str], Sequence[str]]]) -> list[int]:
    """Sorts (name, inputs, outputs) triples so that they can run, moving as few as it can.

    It returns their positions.
    """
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
    outputs: Mapping[str, TensorType | None],
    constants: Mapping[str, Stored | Constant],
    operations: Sequence[Operation],
) -> Graph:
    tensors: dict[str, Tensor] = {
        name: given if isinstance(given, Constant) else make_constant(name, given) for name, given in constants.items()
    }

    def define(name: str, kind: TensorType | None, owner: str) -> Tensor:
        if not name:
            return Variable("")
        if name in tensors:
            raise NetconvError(f"{owner} defines the tensor {name!r}, which is already defined.")
        tensors[name] = Variable(name, kind.dtype, kind.shape and labelled(kind.shape)) if kind else Variable(name)
        if kind and kind.container:
            tensors[name].container = kind.container
        return tensors[name]

    def find(name: str, owner: str) -> Tensor:
        if name and name not in tensors:
            raise NetconvError(f"{owner} names the tensor {name!r}, which nothing defines.{suggestion(name, tensors)}")
        return tensors[name] if name else Variable("")

    graph_inputs = [define(name, kind, "The list of inputs") for name, kind in inputs.items()]
    nodes: dict[str, Node] = {}
    for index in execution_order([(operation.name, operation.inputs, operation.outputs) for operation in operations]):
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
    return Graph(list(nodes.values()), graph_inputs, graph_outputs, opset)


def capture(operation: Operation) -> None:
    """Appends to the operation's inputs all that its subgraphs read from outside, by the outer names."""
    reads = {name: _outer_reads(body) for name, body in sorted(operation.subgraphs.items())}
    outer = list(dict.fromkeys(name for names in reads.values() for name in names))
    operation.inputs = operation.inputs + outer
    for name, names in reads.items():
        operation.attrs[name].captured = [tensor if tensor in names else "" for tensor in outer]


def released(operation: Operation) -> Operation:
    """Undoes `capture` on a copy that may be changed. Its subgraphs name outer tensors by their outer names."""
    own = operation.own_count
    attrs = dict(operation.attrs)
    for key, body in operation.subgraphs.items():
        outer = {name: given for name, given in zip(body.captured, operation.inputs[own:], strict=True) if name}
        attrs[key] = replace(
            body,
            operations=[replace(inner, inputs=[outer.get(n, n) for n in inner.inputs]) for inner in body.operations],
            outputs=[outer.get(name, name) for name in body.outputs],
            captured=[],
            declared={outer.get(name, name): kind for name, kind in body.declared.items()},
        )
    return replace(operation, inputs=operation.inputs[:own], outputs=list(operation.outputs), attrs=attrs)


def _outer_reads(body: Subgraph) -> dict[str, None]:
    defined = {"", *body.parameters, *(name for operation in body.operations for name in operation.outputs)}
    used = [name for operation in body.operations for name in operation.inputs] + body.outputs
    return dict.fromkeys(name for name in used if name not in defined)
