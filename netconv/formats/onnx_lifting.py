"""Lifts an old model to the opset that the rest of netconv knows."""

import onnx
import onnx.version_converter

from netconv.formats.onnx_source import default_opset, name_nodes
from netconv.model.errors import NetconvError, UnsupportedError
from netconv.model.operators import OLDEST_OPSET


def lift(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The converter copies the model, so large weights should have become inputs before this."""
    opset = default_opset(proto)
    assert opset is not None
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"its opset {opset} is newer than the installed onnx package. Upgrade onnx.")
    if opset >= OLDEST_OPSET:
        return proto
    try:
        lifted = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise NetconvError(
            f"it cannot be lifted from opset {opset} to {OLDEST_OPSET}. Export it at a newer opset. ({error})"
        ) from error
    _restore_names(proto.graph, lifted.graph)
    return lifted


def _restore_names(source: onnx.GraphProto, lifted: onnx.GraphProto) -> None:
    """A node that the converter replaced (Upsample, Scatter) loses its name, but keeps its neighbours."""
    kept = {node.name for node in lifted.node}
    lost = [node for node in source.node if node.name not in kept and node.input]
    by_input: dict[str, list[str]] = {}
    for node in lost:
        by_input.setdefault(node.input[0], []).append(node.name)
    for node in lifted.node:
        if not node.name and node.input and by_input.get(node.input[0]):
            node.name = by_input[node.input[0]].pop(0)
    name_nodes(lifted)
