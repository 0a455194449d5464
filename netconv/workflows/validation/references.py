"""The ONNX source as a reference, for its outputs and for any of its tensors."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import onnx

from netconv.base.errors import NetconvError
from netconv.ir.assembly import execution_order
from netconv.ir.graph import Model
from netconv.ir.types import Array, TensorType
from netconv.peers.bodies import open_bodies
from netconv.peers.choices import Choices
from netconv.peers.dequantized import compute_in_floats
from netconv.peers.exact import exact_onnx_runner
from netconv.peers.onnx_edits import feed, names_read, select_outputs, subgraphs, tensor_names
from netconv.peers.onnx_runtime import FaithfulRunner
from netconv.peers.runner import Provenance, Reference
from netconv.workflows.conversion.original import source_for

ONNX_RUNTIME = "onnxruntime"

Edit = Callable[[onnx.ModelProto], None]


def onnx_reference(
    proto: onnx.ModelProto, path: Path, *, exact: bool = False, provenance: Provenance | None = None
) -> Reference:
    """A reference that runs an ONNX model. `path` is the model's file, beside which its external weights lie."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    shapes = {i.name: TensorType.from_proto(i.type).shape for i in proto.graph.input if i.name not in weights}
    fixed: dict[str | int, int] = {name: s[0] for name, s in shapes.items() if s and isinstance(s[0], int) and s[0]}
    folder = path.resolve().parent
    provenance = provenance or Provenance(ONNX_RUNTIME)
    runner = exact_onnx_runner(proto, folder) if exact else FaithfulRunner(proto, folder, provenance)
    return Reference(runner, fixed, provenance=provenance)


def source_reference(
    path: Path, outputs: Sequence[str], choices: Choices, *, exact: bool = False, in_floats: bool = False
) -> Reference:
    """A reference that runs the source. With `in_floats`, it is an error if the source has no integer operator."""
    provenance = Provenance(ONNX_RUNTIME)
    proto = choices.impose(source_for(path, outputs, inside=choices.layers, notify=provenance.note))
    if in_floats and not compute_in_floats(proto):
        raise NetconvError(f"{path} has no integer operators.")
    return onnx_reference(proto, path, exact=exact, provenance=provenance)


class SourceGraph:
    """The part of the source that the model's outputs need. Each run edits it, and so reads the file anew.

    Its integer operators are computed in floats.
    """

    def __init__(self, path: Path, model: Model, choices: Choices, *, exact: bool = False) -> None:
        self.path, self.choices, self.exact = path, choices, exact
        self._outputs = [tensor.name for tensor in model.graph.outputs]
        # The model has named the unnamed layers.
        self._names = {t: layer.name for layer in reversed(model.source_layers.values()) for t in layer.tensors}
        graph = source_for(path, self._outputs, inside=self._names).graph
        layers = list(self._layers(graph.node))
        self.producers = {tensor: name for name, _, outputs in layers for tensor in outputs if tensor}  # in order
        self.inputs = {name: inputs for name, inputs, _ in layers}
        self.outermost = tensor_names(graph)

    def _layers(self, nodes: Sequence[onnx.NodeProto]) -> Iterator[tuple[str, list[str], Sequence[str]]]:
        """Yields the layers in order. A branch or loop follows the layers inside it, and reads their results."""
        layers = [(self._names.get(n.output[0]) or n.name or n.output[0], names_read(n), n.output) for n in nodes]
        for index in execution_order(layers):
            name, inputs, outputs = layers[index]
            bodies = subgraphs(nodes[index])
            yield from (layer for body in bodies for layer in self._layers(body.node))
            yield name, inputs + [info.name for body in bodies for info in body.output], outputs

    def values(
        self,
        inputs: Mapping[str, Array],
        names: Collection[str],
        edit: Edit | None = None,
        fed: Mapping[str, Array] | None = None,
    ) -> dict[str, Array]:
        """Computes the named tensors. One inside a loop gets its value in the first iteration.

        If a body cannot run on these inputs, the tensors of all bodies are left out.
        The readers of the `fed` tensors take those values in place of the computed ones.
        """
        if not self.outermost.issuperset(names):
            with contextlib.suppress(NetconvError):
                return self._values(inputs, names, edit, fed or {})
        return self._values(inputs, [name for name in names if name in self.outermost], edit, fed or {})

    def _values(
        self, inputs: Mapping[str, Array], names: Collection[str], edit: Edit | None, fed: Mapping[str, Array]
    ) -> dict[str, Array]:
        if not names:
            return {}
        # The batch runs whole, since an inner tensor may interleave its items and could not be joined from pieces.
        proto = self.choices.impose(source_for(self.path, self._outputs, inputs, inside=self._names))
        compute_in_floats(proto)
        if edit:
            edit(proto)
        open_bodies(proto.graph, set(names))
        names = [*filter(tensor_names(proto.graph).__contains__, names)]
        inputs = {**inputs, **feed(proto.graph, fed)}
        select_outputs(proto.graph, names)
        return dict(zip(names, onnx_reference(proto, self.path, exact=self.exact).run(inputs), strict=True))

    def layers_behind(self, tensor: str, boundary: Collection[str] = ()) -> set[str]:
        """The layers that compute a tensor from the tensors of the boundary."""
        layers, pending = set(), [tensor]
        while pending:
            if (layer := self.producers.get(pending.pop())) is not None and layer not in layers:
                layers.add(layer)
                pending += (name for name in self.inputs[layer] if name not in boundary)
        return layers
