"""Types that hold for every input size, for the passes and for display."""

import onnx
import onnx_graphsurgeon as gs

from netconv.model.graph import Model, constant_value, optional_input
from netconv.model.operators import INFERENCE_OPSET, SMALL_TENSOR, Operation
from netconv.model.types import Dimension, TensorType, static_shape


def to_onnx(model: Model, *, weights: bool = True) -> onnx.ModelProto:
    """The graph as ONNX. Without `weights`, large constants become inputs."""
    graph = onnx.GraphProto(name="netconv")
    graph.node.extend(Operation.of(node).to_proto(model.opset) for node in model.graph.nodes)
    inputs = list(model.graph.inputs)
    for tensor in model.tensors():
        if isinstance(tensor, gs.Constant):
            if weights or tensor.values.size <= SMALL_TENSOR:
                graph.initializer.append(onnx.numpy_helper.from_array(tensor.values, tensor.name))
            else:
                inputs.append(tensor)
    graph.input.extend(onnx.helper.make_value_info(t.name, TensorType.of(t).to_proto()) for t in inputs)
    for tensor in model.graph.outputs:
        graph.output.append(onnx.helper.make_value_info(tensor.name, TensorType(tensor.dtype, None).to_proto()))
    opsets = [onnx.helper.make_opsetid("", model.opset)]
    version = onnx.helper.find_min_ir_version_for(opsets)
    domains = sorted({node.domain for node in graph.node if node.domain})
    opsets += [onnx.helper.make_opsetid(domain, 1) for domain in domains]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version)


def infer_types(model: Model) -> None:
    """Sets the type of every computed tensor. Shapes that the source declared for them are not trusted."""
    proto = to_onnx(model, weights=False)
    proto.opset_import[0].version = max(model.opset, INFERENCE_OPSET)
    _hide_inexact_scales(model, proto.graph)
    inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    types = {info.name: TensorType.from_proto(info.type) for info in (*inferred.value_info, *inferred.output)}
    for node in model.graph.nodes:
        for tensor in node.outputs:
            kind = types.get(tensor.name, TensorType(tensor.dtype, None))
            tensor.dtype, tensor.shape = kind.dtype, kind.shape


def _hide_inexact_scales(model: Model, graph: onnx.GraphProto) -> None:
    """With a scale such as 0.7, ONNX's inference may get a size one less than `Operation.infer` does."""
    for node, proto in zip(model.graph.nodes, graph.node, strict=True):
        scales = constant_value(optional_input(node, 2)) if node.op == "Resize" else None
        if scales is not None and (scales * 256 % 1).any():
            proto.input[2] = f"{node.outputs[0].name}/unknown scales"
            graph.input.append(onnx.helper.make_value_info(proto.input[2], TensorType.of(scales).to_proto()))


def refine_types(model: Model, node: gs.Node) -> None:
    """Fixes output shapes that have become static since `infer_types`, because an input has."""
    inputs = [tensor for tensor in node.inputs if tensor.name]
    if all(static_shape(tensor.shape) is not None for tensor in node.outputs):
        return
    if any(tensor.dtype is None or static_shape(tensor.shape) is None for tensor in inputs):
        return
    types = Operation.of(node).infer(
        model.opset,
        {tensor.name: TensorType.of(tensor) for tensor in inputs},
        {tensor.name: tensor.values for tensor in inputs if isinstance(tensor, gs.Constant)},
    )
    for tensor in node.outputs:
        if (kind := types.get(tensor.name)) and static_shape(kind.shape) is not None:
            tensor.dtype, tensor.shape = kind.dtype, kind.shape


def declared_type(tensor: gs.Tensor) -> TensorType:
    """A tensor's type without the placeholder names that inference invents."""

    def declared(dim: Dimension) -> Dimension:
        return None if isinstance(dim, str) and dim.startswith("unk__") else dim

    return TensorType(tensor.dtype, None if tensor.shape is None else tuple(map(declared, tensor.shape)))


def output_type(model: Model, tensor: gs.Tensor, rank: int | None = None) -> TensorType:
    """With the source's names for the sizes that inference leaves open. `rank` stands in for an unknown one."""
    shape = declared_type(tensor).shape if rank is None else (None,) * rank
    axes = model.output_axes.get(tensor.name, ())
    if shape is not None and len(shape) == len(axes):
        shape = tuple(
            name if dim is None and isinstance(name, str) else dim for dim, name in zip(shape, axes, strict=True)
        )
    return TensorType(tensor.dtype, shape)
