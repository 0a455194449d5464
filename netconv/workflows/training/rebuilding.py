"""Makes a model anew from a changed list of its layers."""

from collections.abc import Mapping, Sequence

from netconv.ir.assembly import assemble
from netconv.ir.graph import Model
from netconv.ir.inference import infer_types
from netconv.ir.operation import Operation
from netconv.ir.types import Array, TensorType

_KEPT = ("folded", "metadata", "domains", "declared", "source", "source_opset", "read_from")


def rebuilt(model: Model, operations: Sequence[Operation], constants: Mapping[str, Array]) -> Model:
    """A model of these operations, with the given model's inputs and outputs, and no fused groups."""
    inputs, outputs = ({t.name: TensorType.of(t) for t in side} for side in (model.graph.inputs, model.graph.outputs))
    graph = assemble(model.opset, inputs, outputs, constants, operations)
    result = Model(graph, dict(model.source_layers), **{name: getattr(model, name) for name in _KEPT})
    infer_types(result)
    return result


def needed(operations: Sequence[Operation], tensors: Sequence[str]) -> list[Operation]:
    """The operations that these tensors depend on."""
    wanted = set(tensors)
    kept = []
    for operation in reversed(operations):
        if not wanted.isdisjoint(filter(None, operation.outputs)):
            kept.append(operation)
            wanted.update(operation.inputs)
    return kept[::-1]
