"""The ONNX source as a reference for any of its tensors."""

from collections.abc import Collection, Mapping
from pathlib import Path

from netconv.formats.onnx_source import names_read
from netconv.model.graph import Model
from netconv.model.types import Array, Shape
from netconv.peers.onnx_runtime import onnx_reference, prepare_source


class SourceGraph:
    """The part of the source that the model's outputs need. Each run reads the file, as the runner consumes it."""

    def __init__(self, path: Path, model: Model) -> None:
        self.path = path
        graph = prepare_source(path, [tensor.name for tensor in model.graph.outputs]).graph
        self.producers = {name: node.name for node in graph.node for name in node.output if name}  # in order
        self.inputs = {node.name: names_read(node) for node in graph.node}

    def values(
        self, inputs: Mapping[str, Array], shapes: Mapping[str, Shape], *, whole: bool = False
    ) -> dict[str, Array]:
        """The tensors that `shapes` names. Their shapes show where each has its batch, unless that must run whole."""
        reference = onnx_reference(prepare_source(self.path, list(shapes)), self.path.resolve().parent)
        values = reference.run(inputs) if whole else reference.run_in_pieces(inputs, list(shapes.values()))
        return dict(zip(shapes, values, strict=True))

    def layers_behind(self, tensor: str, boundary: Collection[str] = ()) -> set[str]:
        """The layers that compute a tensor from the tensors of the boundary."""
        layers, pending = set(), [tensor]
        while pending:
            if (layer := self.producers.get(pending.pop())) is not None and layer not in layers:
                layers.add(layer)
                pending += (name for name in self.inputs[layer] if name not in boundary)
        return layers
