"""Opens a branch or a loop's body as a model of its own, so that passes need not know where they are."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from netconv.ir.assembly import assemble, capture, released
from netconv.ir.graph import Model
from netconv.ir.inference import infer_types, known_of, subgraph_inputs
from netconv.ir.node import Constant, Node, Tensor, constant_like, set_stored_values, stored_values
from netconv.ir.operation import Operation, Subgraph


@contextmanager
def opened_bodies(model: Model, node: Node) -> Iterator[list[Model]]:
    """Opens the node's subgraphs as models without fused groups. What the block changes is put back into the node."""
    operation = released(Operation.of(node))
    outer = {tensor.name: tensor for tensor in node.inputs}
    reads = {
        name: {o for inner in b.operations for o in inner.inputs} | {*b.outputs}
        for name, b in operation.subgraphs.items()
    }
    users = Counter([*operation.inputs, *(tensor for names in reads.values() for tensor in names)])
    shared = {name for name, tensor in outer.items() if model.readers(tensor) - 1 + users[name] > 1}
    bodies = {
        name: _open(model, operation, body, {n: t for n, t in outer.items() if n and n in reads[name]}, shared)
        for name, body in operation.subgraphs.items()
    }
    yield list(bodies.values())
    for name, inner in bodies.items():
        operation.attrs[name] = _close(model, inner, operation.attrs[name], outer)
    capture(operation)
    node.attrs = operation.attrs
    node.inputs = [outer[name] for name in operation.inputs]


def _open(model: Model, operation: Operation, body: Subgraph, captured: dict[str, Tensor], shared: set[str]) -> Model:
    constants = {name: constant_like(tensor) for name, tensor in captured.items() if isinstance(tensor, Constant)}
    given = subgraph_inputs(operation, body, [None] * len(operation.inputs))
    given |= {name: known_of(model, tensor) for name, tensor in captured.items() if name not in constants}
    inputs = {name: known.type for name, known in given.items()}
    outputs = dict.fromkeys(body.outputs)
    graph = assemble(model.opset, inputs, outputs, constants, body.operations)
    inner = replace(
        model, graph=graph, known={}, captured=given, shared=shared, declared=model.declared | body.declared
    )
    inner.names = model.names
    infer_types(inner)
    return inner


def _close(model: Model, inner: Model, body: Subgraph, outer: dict[str, Tensor]) -> Subgraph:
    """Turns an opened body back into a subgraph. New constants move to the outer graph, which holds them all."""
    for constant in (tensor for tensor in inner.tensors() if isinstance(tensor, Constant)):
        if constant.name not in outer:
            outer[constant.name] = constant_like(constant)
        elif isinstance(tensor := outer[constant.name], Constant):
            set_stored_values(tensor, stored_values(constant))  # it has changed only if nothing else reads it
    model.grown_bytes = max(model.grown_bytes, inner.grown_bytes)
    return replace(body, operations=list(map(Operation.of, inner.graph.nodes)))
