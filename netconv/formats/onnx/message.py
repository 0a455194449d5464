"""A model's graph as an ONNX message."""

import contextlib
import logging

import onnx
import onnx_graphsurgeon as gs

from netconv.model.binding import Binder
from netconv.model.errors import NetconvError, gist
from netconv.model.graph import Model
from netconv.model.inference import output_type
from netconv.model.operation import Operation, nested
from netconv.model.schemas import INFERENCE_OPSET
from netconv.model.types import SMALL_TENSOR, TensorType

log = logging.getLogger(__name__)

_TRIAL_SIZE = 64


def to_onnx(model: Model, *, weights: bool = True) -> onnx.ModelProto:
    """Without `weights`, large constants become inputs."""
    graph, operations = onnx.GraphProto(name="netconv"), list(map(Operation.of, model.graph.nodes))
    graph.node.extend(operation.to_proto(model.opset) for operation in operations)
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
    rounds_up = any(operation.attrs.get("ceil_mode") for operation in nested(operations))
    opsets = [onnx.helper.make_opsetid("", max(model.opset, INFERENCE_OPSET * rounds_up))]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=onnx.helper.find_min_ir_version_for(opsets))


def declare_outputs(proto: onnx.ModelProto, model: Model) -> None:
    """A size on which onnx's inference differs from netconv's is left open, as checkers and engines compare them."""
    inferred = onnx.shape_inference.infer_shapes(proto).graph.output
    for tensor, info, theirs in zip(model.graph.outputs, proto.graph.output, inferred, strict=True):
        shape, other = output_type(model, tensor).shape, TensorType.from_proto(theirs.type).shape
        if shape is None:
            shape = _trial_shape(model, tensor.name)
        elif other is not None and len(other) == len(shape):
            shape = tuple(
                None if isinstance(b, int) and isinstance(a, int) and a != b else a
                for a, b in zip(shape, other, strict=True)
            )
        info.type.CopyFrom(TensorType(tensor.dtype, shape).to_proto())


def _trial_shape(model: Model, output: str) -> tuple[None, ...] | None:
    """ONNX wants every output's rank. Where neither inference nor the source gives it, likely sizes may show it."""
    inputs = model.graph.inputs
    shapes = {t.name: tuple(dim if isinstance(dim, int) else _TRIAL_SIZE for dim in t.shape or ()) for t in inputs}
    if all(tensor.shape is not None for tensor in inputs):
        with contextlib.suppress(NetconvError):
            binding = Binder(model, {node.op for node in model.graph.nodes}).bind(shapes)
            return (None,) * len(binding.tensors[output].shape)
    return None


def run_checker(proto: onnx.ModelProto) -> None:
    """A source may fail the checker and still run in the engines, so this only gives a notice."""
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        log.warning(f"ONNX's checker does not accept the written model: {gist(error)}")
