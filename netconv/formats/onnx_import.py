"""ONNX file to Model."""

import logging
from pathlib import Path

import numpy as np
import onnx

from netconv.formats.branches import close_branches
from netconv.formats.files import blaming
from netconv.formats.module_paths import module_paths
from netconv.formats.onnx_lifting import lift
from netconv.formats.onnx_repairs import repair
from netconv.formats.onnx_source import (
    default_opset,
    inner_tensors,
    normalize,
    open_onnx,
    source_digest,
    to_inference_form,
)
from netconv.model.assembly import assemble
from netconv.model.errors import NetconvError, UnsupportedError, abridged
from netconv.model.graph import Model
from netconv.model.inference import infer_types
from netconv.model.operators import SMALL_TENSOR, Operation, attribute_value, constant_of
from netconv.model.records import Source, SourceLayer
from netconv.model.types import Array, TensorType

log = logging.getLogger(__name__)


def read_onnx(path: Path) -> Model:
    with blaming(path):
        proto = open_onnx(path)
        source = Source(path.resolve(), source_digest(path, proto))
        model = from_proto(proto, path.resolve().parent)
    model.source = source
    return model


def from_proto(proto: onnx.ModelProto, folder: Path) -> Model:
    """Takes `proto` apart. External data is looked for in `folder`."""
    proto = normalize(proto)
    if trained := to_inference_form(proto):
        log.warning(
            f"The model was exported in training mode ({abridged(trained, 3)}). It is converted for inference: "
            "running statistics and no dropout. Such an export also moves the running statistics."
        )
    weight_names = {tensor.name for tensor in proto.graph.initializer}
    constants = _take_constants(proto.graph, folder)
    inputs = {info.name: _input_type(info) for info in proto.graph.input if info.name not in constants}
    outputs = {info.name: TensorType.from_proto(info.type) for info in proto.graph.output}
    described = {node.name: _describe(node, weight_names) for node in proto.graph.node}

    for tensor in inner_tensors(proto.graph):
        if onnx.external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(onnx.numpy_helper.from_array(_array(tensor, folder), tensor.name))
    lifted = lift(_skeleton(proto, inputs, constants))
    constants = _take_constants(lifted.graph, folder) | constants
    operations = [Operation.from_proto(node) for node in lifted.graph.node]
    close_branches(operations, constants, taken={*inputs, *constants})
    opset = default_opset(lifted)
    assert opset is not None
    model = Model(assemble(opset, inputs, outputs, constants, operations))
    for node in model.graph.nodes:
        model.source_layers[node.name] = described.get(node.name) or SourceLayer(node.name, node.op)
    infer_types(model)
    if repair(model):
        infer_types(model)
    return model


def _input_type(info: onnx.ValueInfoProto) -> TensorType:
    kind = TensorType.from_proto(info.type)
    if kind.dtype is None:
        raise UnsupportedError(f"The input {info.name!r} is not a tensor. Sequences and maps are not supported.")
    # Some exporters write 0 for a dynamic size.
    return TensorType(kind.dtype, None if kind.shape is None else tuple(dim or None for dim in kind.shape))


def _describe(node: onnx.NodeProto, weight_names: set[str]) -> SourceLayer:
    weights = [name for name in node.input if name in weight_names]
    tensors = tuple(dict.fromkeys([*filter(None, node.output), *weights]))
    return SourceLayer(node.name, node.op_type, tensors, module_paths(node, weights))


def _take_constants(graph: onnx.GraphProto, folder: Path) -> dict[str, Array]:
    """The initializers and the values of Constant nodes. Those nodes leave the graph."""
    constants = {tensor.name: _array(tensor, folder) for tensor in graph.initializer}
    constants |= {sparse.values.name: _dense(sparse, folder) for sparse in graph.sparse_initializer}
    for node in graph.node:
        if _is_constant(node):
            constants[node.output[0]] = _constant_value(node.attribute[0], folder)
    graph.node.sort(key=_is_constant)  # stable; deleting one by one would be quadratic
    del graph.node[sum(not _is_constant(node) for node in graph.node) :]
    return constants


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1


def _constant_value(attribute: onnx.AttributeProto, folder: Path) -> Array:
    if attribute.name == "value":
        return _array(attribute.t, folder)
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor, folder)
    return constant_of({attribute.name: attribute_value(attribute)})


def _array(tensor: onnx.TensorProto, folder: Path) -> Array:
    try:
        return onnx.numpy_helper.to_array(tensor, str(folder))
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise NetconvError(f"the weight {tensor.name!r} is damaged. Export the model again. ({error})") from error


def _dense(sparse: onnx.SparseTensorProto, folder: Path) -> Array:
    values, indices = _array(sparse.values, folder), _array(sparse.indices, folder)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _skeleton(proto: onnx.ModelProto, inputs: dict[str, TensorType], constants: dict[str, Array]) -> onnx.ModelProto:
    """The model with its large weights as inputs, and without the shapes that it declares inside."""
    graph = onnx.GraphProto(name="skeleton", node=proto.graph.node)
    declared = dict(inputs)
    for name, values in constants.items():
        if values.size <= SMALL_TENSOR:
            graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        else:
            declared[name] = TensorType.of(values)
    graph.input.extend(onnx.helper.make_value_info(name, kind.to_proto()) for name, kind in declared.items())
    for info in proto.graph.output:
        kind = TensorType(TensorType.from_proto(info.type).dtype, None)
        graph.output.append(onnx.helper.make_value_info(info.name, kind.to_proto()))
    return onnx.helper.make_model(graph, opset_imports=proto.opset_import)
