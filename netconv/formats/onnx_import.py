"""A source to Model."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from netconv.formats.branches import close_branches
from netconv.formats.files import blaming, sha256_of
from netconv.formats.module_paths import module_paths
from netconv.formats.onnx_file import read_tensor
from netconv.formats.onnx_lifting import lift
from netconv.formats.onnx_repairs import repair
from netconv.formats.onnx_source import default_opset, inner_tensors, normalize, to_inference_form
from netconv.formats.sources import open_source, source_files
from netconv.model.assembly import assemble
from netconv.model.errors import NetconvError, UnsupportedError, abridged
from netconv.model.graph import Model
from netconv.model.inference import infer_types
from netconv.model.limits import check_generated
from netconv.model.operators import SMALL_TENSOR, Operation, attribute_value, constant_of
from netconv.model.records import Source, SourceLayer
from netconv.model.types import Array, TensorType

log = logging.getLogger(__name__)


def read_source(path: Path, *, may_invent_weights: bool = False) -> Model:
    with blaming(path), ThreadPoolExecutor(1) as pool:
        proto = open_source(path, with_weights=False, may_invent_weights=may_invent_weights)
        files = source_files(path, proto)
        digest = pool.submit(sha256_of, files)
        model = from_proto(proto, files[0].parent)
        named = path.parent.resolve() / path.name  # a link stays one, since its data lies beside it
        model.source, model.read_from = Source(named, digest.result()), tuple(files)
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
            tensor.CopyFrom(onnx.numpy_helper.from_array(read_tensor(tensor, folder), tensor.name))
    lifted = lift(_skeleton(proto, inputs, constants))
    constants = _take_constants(lifted.graph, folder) | constants
    operations = [Operation.from_proto(node) for node in lifted.graph.node]
    close_branches(operations, constants, taken={*inputs, *constants})
    opset = default_opset(lifted)
    assert opset is not None
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    model = Model(assemble(opset, inputs, outputs, constants, operations), metadata=metadata)
    model.output_axes = {name: kind.shape or () for name, kind in outputs.items()}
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
    sparse = [*graph.sparse_initializer, *(each.sparse_tensor for node in graph.node for each in node.attribute[:1])]
    check_generated(sum(4 * abs(math.prod(each.dims)) for each in sparse), "its sparse weights")
    constants = {tensor.name: read_tensor(tensor, folder) for tensor in graph.initializer}
    constants |= {each.values.name: _dense(each, folder) for each in graph.sparse_initializer}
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
        return read_tensor(attribute.t, folder)
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor, folder)
    return constant_of({attribute.name: attribute_value(attribute)})


def _dense(sparse: onnx.SparseTensorProto, folder: Path) -> Array:
    values, indices = read_tensor(sparse.values, folder), read_tensor(sparse.indices, folder)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise NetconvError(f"the sparse weight {sparse.values.name!r} is damaged. ({error})") from error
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
