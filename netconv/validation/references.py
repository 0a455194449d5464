"""The ONNX source as a reference, for its outputs and for any of its tensors."""

from collections.abc import Collection, Mapping
from pathlib import Path

import onnx

from netconv.conversion.original import source_for
from netconv.model.assembly import execution_order
from netconv.model.graph import Model
from netconv.model.types import Array, TensorType
from netconv.peers.exact import exact_onnx_runner
from netconv.peers.onnx_edits import names_read, select_outputs
from netconv.peers.onnx_runtime import faithful_runner
from netconv.peers.runner import Reference


def onnx_reference(proto: onnx.ModelProto, path: Path, *, exact: bool = False) -> Reference:
    """`path` is the file that it came from."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    shapes = {i.name: TensorType.from_proto(i.type).shape for i in proto.graph.input if i.name not in weights}
    fixed: dict[str | int, int] = {name: s[0] for name, s in shapes.items() if s and isinstance(s[0], int) and s[0]}
    return Reference((exact_onnx_runner if exact else faithful_runner)(proto, path.resolve().parent), fixed)


class SourceGraph:
    """The part of the source that the model's outputs need. Each run reads the file anew, as it cuts it."""

    def __init__(self, path: Path, model: Model, *, exact: bool = False) -> None:
        self.path, self.exact = path, exact
        self._outputs = [tensor.name for tensor in model.graph.outputs]
        nodes = source_for(path, self._outputs, inside_functions=True).graph.node
        # The model has named the unnamed layers.
        names = {tensor: layer.name for layer in reversed(model.source_layers.values()) for tensor in layer.tensors}
        layers = [
            (names.get(node.output[0]) or node.name or node.output[0], names_read(node), node.output) for node in nodes
        ]
        layers = [layers[index] for index in execution_order(layers)]
        self.producers = {tensor: name for name, _, outputs in layers for tensor in outputs if tensor}  # in order
        self.inputs = {name: inputs for name, inputs, _ in layers}

    def values(self, inputs: Mapping[str, Array], names: Collection[str]) -> dict[str, Array]:
        if not names:
            return {}
        # Not a piece of the batch at a time, as for outputs: inside, its items may lie between each other.
        proto = source_for(self.path, self._outputs, inputs, inside_functions=True)
        select_outputs(proto.graph, list(names))
        return dict(zip(names, onnx_reference(proto, self.path, exact=self.exact).run(inputs), strict=True))

    def layers_behind(self, tensor: str, boundary: Collection[str] = ()) -> set[str]:
        """The layers that compute a tensor from the tensors of the boundary."""
        layers, pending = set(), [tensor]
        while pending:
            if (layer := self.producers.get(pending.pop())) is not None and layer not in layers:
                layers.add(layer)
                pending += (name for name in self.inputs[layer] if name not in boundary)
        return layers
