"""The ONNX source as a reference for any of its tensors."""

from collections.abc import Collection, Mapping
from pathlib import Path

from netconv.formats.onnx_source import names_read
from netconv.model.graph import Model
from netconv.model.types import Array
from netconv.peers.onnx_runtime import cut, onnx_reference, prepare_source
from netconv.source import source_for


class SourceGraph:
    """The part of the source that the model's outputs need. Each run reads the file, as the runner consumes it."""

    def __init__(self, path: Path, model: Model) -> None:
        self.path = path
        self._outputs = [tensor.name for tensor in model.graph.outputs]
        graph = prepare_source(path, self._outputs).graph
        self.producers = {name: node.name for node in graph.node for name in node.output if name}  # in order
        self.inputs = {node.name: names_read(node) for node in graph.node}

    def values(self, inputs: Mapping[str, Array], names: Collection[str]) -> dict[str, Array]:
        if not names:
            return {}
        # Not a piece of the batch at a time, as for outputs: inside, its items may lie between each other.
        proto = source_for(self.path, self._outputs, inputs)
        cut(proto.graph, list(names))
        reference = onnx_reference(proto, self.path.resolve().parent)
        return dict(zip(names, reference.run(inputs), strict=True))

    def layers_behind(self, tensor: str, boundary: Collection[str] = ()) -> set[str]:
        """The layers that compute a tensor from the tensors of the boundary."""
        layers, pending = set(), [tensor]
        while pending:
            if (layer := self.producers.get(pending.pop())) is not None and layer not in layers:
                layers.add(layer)
                pending += (name for name in self.inputs[layer] if name not in boundary)
        return layers
