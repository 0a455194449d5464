"""Reads a session's model. It needs onnx and the passes, so a session that starts from the cache never imports it."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import onnx

from netconv.base.errors import NetconvError, UnsupportedError, abridged
from netconv.formats.onnx.importing import from_proto
from netconv.formats.onnx.reading import GraphReader
from netconv.formats.onnx.training_mode import to_inference_form
from netconv.formats.protos.parsing import follow_links, parse_onnx
from netconv.formats.protos.structure import check_extent, stored_tensors
from netconv.ir.graph import Model
from netconv.ir.schemas import FIRST_IR_WITH_DEFAULTS
from netconv.onnxruntime.errors import InvalidArgument, InvalidProtobuf
from netconv.onnxruntime.interface import Interface, ModelMetadata, NodeArg
from netconv.onnxruntime.session_options import ModelEdits
from netconv.runtime.compiler.ownership import hand_over
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import apply_options


def _parsed(path: Path, edits: ModelEdits) -> onnx.ModelProto:
    """Takes the file for ONNX whatever its suffix is, as ONNX Runtime does."""
    with path.open("rb") as file:
        if file.read(8)[4:] == b"ORTM":
            raise UnsupportedError("it has ONNX Runtime's own format. Give the ONNX file that it was made from.")
    try:
        proto = parse_onnx(path, with_weights=False)
    except NetconvError as error:
        raise InvalidProtobuf(str(error)) from error
    if not proto.graph.output or not proto.opset_import:
        raise NetconvError("it holds no whole ONNX graph. Export or download it again.")
    check_extent(proto)
    _edit(proto, edits)
    return proto


def read_interface(path: Path, edits: ModelEdits) -> Interface:
    proto = _parsed(path, edits)
    graph = proto.graph
    weights = _weight_names(graph)
    inputs = tuple(_node_arg(info) for info in graph.input if info.name not in weights)
    overridable = [info for info in graph.input if info.name in weights and proto.ir_version >= FIRST_IR_WITH_DEFAULTS]
    locations = {e.value for tensor in stored_tensors(proto) for e in tensor.external_data if e.key == "location"}
    metadata = ModelMetadata(
        proto.producer_name,
        graph.name,
        proto.domain,
        proto.doc_string,
        graph.doc_string,
        proto.model_version if proto.HasField("model_version") else 2**63 - 1,
        {entry.key: entry.value for entry in proto.metadata_props},
    )
    external_files = tuple(sorted(locations - {path.resolve().name}))
    return Interface(inputs, _outputs(proto), tuple(map(_node_arg, overridable)), metadata, external_files)


def read_model(path: Path, edits: ModelEdits, redefined: Collection[str]) -> Model:
    """Converts the model with the default passes.

    Of the `redefined` names, initializers become inputs, and scalars take any shape.
    """
    proto = _parsed(path, edits)
    if path.is_symlink():
        follow_links(stored_tensors(proto), path)
    graph, folder = proto.graph, path.resolve().parent
    _remove(graph.initializer, redefined)
    _remove(graph.input, _weight_names(graph))
    for info in graph.input:
        if info.name in redefined and _dims(info.type) == []:
            _tensor_type(info.type).ClearField("shape")
    _refuse_training_mode(proto, folder)
    model = from_proto(proto, folder)
    del proto, graph  # they may hold a copy of the weights
    return hand_over(apply_options(model, ConvertOptions()))


def _weight_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer))}


def _remove(items: "list[onnx.TensorProto] | list[onnx.ValueInfoProto]", names: Collection[str]) -> None:
    for position in reversed(range(len(items))):
        if items[position].name in names:
            del items[position]


def _edit(proto: onnx.ModelProto, edits: ModelEdits) -> None:
    for tensor in (tensor for graph in _graphs(proto.graph) for tensor in graph.initializer):
        if (array := edits.weights.get(tensor.name)) is not None:
            given = onnx.numpy_helper.from_array(array, tensor.name)
            if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
                raise InvalidArgument(f"SessionOptions gives the initializer {tensor.name!r} another type or shape.")
            tensor.CopyFrom(given)
    for dim in (dim for info in proto.graph.input for dim in info.type.tensor_type.shape.dim):
        size = edits.sizes_by_name.get(dim.dim_param, edits.sizes_by_denotation.get(dim.denotation.lower()))
        if size is not None and not dim.HasField("dim_value"):
            dim.dim_value = size


def _graphs(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.type == attribute.GRAPH:
            yield from _graphs(attribute.g)


def _refuse_training_mode(proto: onnx.ModelProto, folder: Path) -> None:
    """Converting would turn such layers to inference, where ONNX Runtime runs them as they are."""
    nodes = (node for holder in (proto.graph, *proto.functions) for graph in _graphs(holder) for node in graph.node)
    if any(map(_may_train, nodes)):
        reader = GraphReader(proto, folder)
        if layers := to_inference_form(reader.operations, [info.name for info in proto.graph.output], reader.constants):
            raise UnsupportedError(f"it was exported in training mode ({abridged(layers, 3)}). Export it after eval().")


def _may_train(node: onnx.NodeProto) -> bool:
    if node.op_type == "BatchNormalization":
        return len(node.output) > 1 or any(each.name == "training_mode" and each.i for each in node.attribute)
    return node.op_type == "Dropout" and len(node.input) > 2


def _outputs(proto: onnx.ModelProto) -> tuple[NodeArg, ...]:
    """ONNX Runtime completes the declared types by inference, which gives made-up names to unknown sizes."""
    graph = proto.graph
    infos = (*graph.input, *graph.output, *graph.value_info)
    names = {dim.dim_param for info in infos for dim in _dims(info.type) or ()}
    try:
        inferred: Iterable[onnx.ValueInfoProto] = onnx.shape_inference.infer_shapes(proto).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        inferred = graph.output
    return tuple(_node_arg(info, names) for info in inferred)


def _node_arg(info: onnx.ValueInfoProto, names: Collection[str] | None = None) -> NodeArg:
    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return dim.dim_param if dim.dim_param and (names is None or dim.dim_param in names) else None

    dims = _dims(info.type)
    return NodeArg(info.name, _type_string(info.type), None if dims is None else tuple(map(size, dims)))


def _tensor_type(kind: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    return (kind.optional_type.elem_type if kind.HasField("optional_type") else kind).tensor_type


def _dims(kind: onnx.TypeProto) -> list[onnx.TensorShapeProto.Dimension] | None:
    tensor = _tensor_type(kind)
    return list(tensor.shape.dim) if tensor.HasField("shape") else None


def _type_string(kind: onnx.TypeProto) -> str:
    def element(number: int) -> str:
        known = number in onnx.TensorProto.DataType.values()
        return onnx.TensorProto.DataType.Name(number).lower() if known else str(number)

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_string(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_string(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_string(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"
