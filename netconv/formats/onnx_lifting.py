"""Lifts an old model to the opset that the rest of netconv knows."""

import onnx
import onnx.version_converter

from netconv.formats.onnx_source import default_opset, name_nodes
from netconv.model.errors import NetconvError, UnsupportedError
from netconv.model.operators import OLDEST_OPSET, Operation

# ONNX dropped it at opset 13. The runtime still knows it.
DROPPED_MODE = b"tf_half_pixel_for_nn"


def lift(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The converter copies the model, so large weights should have become inputs before this."""
    opset = default_opset(proto)
    assert opset is not None
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"its opset {opset} is newer than the installed onnx package. Upgrade onnx.")
    if opset >= OLDEST_OPSET:
        return proto
    unknown_modes = _prepare(proto.graph)
    try:
        lifted = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise NetconvError(
            f"it cannot be lifted from opset {opset} to {OLDEST_OPSET}. Export it at a newer opset. ({error})"
        ) from error
    _restore_names(proto.graph, lifted.graph)
    for node in lifted.graph.node:
        if node.name in unknown_modes:
            _coordinate_mode(node).s = DROPPED_MODE
    return lifted


def _coordinate_mode(node: onnx.NodeProto) -> onnx.AttributeProto:
    return next(
        (each for each in node.attribute if each.name == "coordinate_transformation_mode"), onnx.AttributeProto()
    )


def _prepare(graph: onnx.GraphProto) -> set[str]:
    """Rewrites what the converter gets wrong. Returns the Resize layers whose mode must be put back after it."""
    hidden = {node.name for node in graph.node if _coordinate_mode(node).s == DROPPED_MODE}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.name in hidden:
            _coordinate_mode(node).s = b"asymmetric"
        elif node.op_type == "GroupNormalization":
            replacement = _as_instance_norm(node)
            del graph.node[index]
            for new in reversed(replacement):
                graph.node.insert(index, new)
    return hidden


def _as_instance_norm(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Before opset 21, GroupNormalization has one scale for each group, and the converter leaves it so."""
    (x, *weights), (y,), make = node.input, node.output, onnx.helper.make_node
    attrs = Operation.from_proto(node).attrs
    target, groups, normalized, shape = (f"{y}/{part}" for part in ("target", "groups", "normalized", "shape"))
    return [
        make("Constant", [], [target], value_ints=[0, attrs.pop("num_groups", 1), -1]),
        make("Reshape", [x, target], [groups]),
        make("InstanceNormalization", [groups, *weights], [normalized], node.name, **attrs),
        make("Shape", [x], [shape]),
        make("Reshape", [normalized, shape], [y]),
    ]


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
