"""Changes to a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from netconv.base.errors import NetconvError, suggestion
from netconv.ir.graph import Model, detach
from netconv.ir.inference import infer_types
from netconv.ir.types import Dimension


def fix_input_shapes(model: Model, shapes: Mapping[str, Sequence[Dimension]]) -> None:
    for tensor in model.graph.inputs:
        tensor.shape = tuple(shapes[tensor.name]) if tensor.name in shapes else tensor.shape
    infer_types(model)


def cut_at(model: Model, names: Sequence[str]) -> Model:
    """Returns the part of a fresh model that computes the named tensors, or the outputs of the named layers."""
    graph = model.graph
    known = {node.name: [tensor for tensor in node.outputs if tensor.name] for node in graph.nodes}
    known |= {tensor.name: [tensor] for tensor in model.tensors()}
    wanted = [name for text in names for name in ([text] if text in known else map(str.strip, text.split(",")))]
    for name in wanted:
        if name not in known:
            raise NetconvError(f"--outputs: there is no tensor or layer {name!r}.{suggestion(name, known)}")
    graph.outputs = list({tensor.name: tensor for name in wanted for tensor in known[name]}.values())
    cut = replace(model)
    for node in reversed(graph.nodes):
        if not any(tensor.outputs or cut.is_output(tensor) for tensor in node.outputs):
            detach(node)
    cut.tidy()
    graph.inputs = [tensor for tensor in graph.inputs if tensor.outputs or cut.is_output(tensor)]
    cut.source_layers = {operation.name: model.source_layers[operation.name] for operation in cut.operations()}
    return cut
