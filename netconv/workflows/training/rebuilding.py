"""Makes a model anew from a changed list of its layers."""

from collections.abc import Mapping, Sequence

from netconv.ir.assembly import assemble
from netconv.ir.graph import Model
from netconv.ir.inference import infer_types
from netconv.ir.operation import Operation
from netconv.ir.types import Array, TensorType

_KEPT = ("folded", "metadata", "domains", "declared", "source", "source_opset", "read_from")


def rebuilt(model: Model, operations: Sequence[Operation], constants: Mapping[str, Array]) -> Model:
    """The result has the model's inputs and outputs, and no groups."""
    inputs, outputs = ({t.name: TensorType.of(t) for t in side} for side in (model.graph.inputs, model.graph.outputs))
    graph = assemble(model.opset, inputs, outputs, constants, operations)
    infer_types(result := Model(graph, dict(model.source_layers), **{name: getattr(model, name) for name in _KEPT}))
    return result


def needed(operations: Sequence[Operation], tensors: Sequence[str]) -> list[Operation]:
    """The operations that these tensors depend on."""
    wanted, kept = set(tensors), []
    for operation in reversed(operations):
        if not wanted.isdisjoint(filter(None, operation.outputs)):
            kept.append(operation)
            wanted.update(operation.inputs)
    return kept[::-1]
