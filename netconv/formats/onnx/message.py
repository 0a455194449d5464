"""A model's graph as an ONNX message."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import onnx

from netconv.analysis.binding import Binder
from netconv.base.errors import NetconvError
from netconv.ir.assembly import capture, released
from netconv.ir.graph import Model
from netconv.ir.inference import output_type
from netconv.ir.names import Names
from netconv.ir.operation import Operation, Subgraph
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.opsets.choice import required_opset
from netconv.ir.opsets.downgrading import Downgrader
from netconv.ir.opsets.upgrading import upgraded
from netconv.ir.schemas import FIRST_IR_WITH_DEFAULTS, INFERENCE_OPSET, schema_of
from netconv.ir.types import SMALL_TENSOR, STORABLE_TYPES, Array, TensorType

_TRIAL_SIZE = 64


def to_onnx(model: Model, *, weights: bool = True, opset: int | None = None) -> onnx.ModelProto:
    """The model as an ONNX message. Without `weights`, its large constants become inputs."""
    opset = opset or written_opset(model)
    constants = model.constants()
    left_out = set() if weights else {name for name, values in constants.items() if _is_large(values)}
    operations = list(map(Operation.of, model.graph.nodes))
    operations = _with_local_constants(operations, model, constants)
    if opset < model.opset:
        layers = {(layer.name, layer.type) for layer in model.source_layers.values()}
        names = Names(constants.keys() | model.known, operations)
        downgrader = Downgrader(model.opset, opset, constants, names, model.source_opset or model.opset, layers)
        operations = downgrader.downgrade(operations, dict(model.known))
    elif opset > model.opset:
        operations = [upgraded(operation, model.opset, opset) for operation in operations]
    graph = onnx.GraphProto(name="netconv", node=[operation.to_proto(opset) for operation in operations])
    graph.input.extend(_value_info(tensor.name, TensorType.of(tensor)) for tensor in model.graph.inputs)
    outputs = {tensor.name: replace(TensorType.of(tensor), shape=None) for tensor in model.graph.outputs}
    graph.output.extend(map(_value_info, outputs, outputs.values()))
    written = {name for operation in operations for name in operation.outputs} - outputs.keys()
    graph.value_info.extend(_value_info(name, kind) for name, kind in model.declared.items() if name in written)
    used = {name for operation in operations for name in operation.inputs} | outputs.keys()
    for name, values in constants.items():
        if name in used and name not in left_out:
            graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        elif name in used:
            graph.input.append(_value_info(name, TensorType.of(values)))
    opsets = [onnx.helper.make_opsetid(*entry) for entry in {"": opset, **model.domains}.items()]
    ir_version = max(onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True), FIRST_IR_WITH_DEFAULTS)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def _is_large(values: Array) -> bool:
    return values.size > SMALL_TENSOR and values.dtype.name in STORABLE_TYPES


def _with_local_constants(operations: list[Operation], model: Model, constants: Mapping[str, Array]) -> list[Operation]:
    """Moves constants back into the subgraphs of opaque operators, whose engine may not let them read outside.

    Quantized weights move too, since ONNX Runtime looks for them beside their DequantizeLinear.
    """
    for index, operation in enumerate(operations):
        if operation.subgraphs:
            operation = operations[index] = released(operation)
            for key, body in operation.subgraphs.items():
                body.operations = _with_local_constants(body.operations, model, constants)
                quantized = (name for inner in body.operations if inner.op == DEQUANTIZE for name in inner.inputs)
                held = {name: constants[name] for name in quantized if name in constants}
                is_opaque = schema_of(operation.op, model.opset) is None
                _hold_constants(body, f"{operation.name}/{key}", constants if is_opaque else held)
            capture(operation)
    return operations


def _hold_constants(body: Subgraph, prefix: str, constants: Mapping[str, Array]) -> None:
    read = [*(name for inner in body.operations for name in inner.inputs), *body.outputs]
    local = {name: f"{prefix}/{name}" for name in read if name in constants}
    for inner in body.operations:
        inner.inputs = [local.get(name, name) for name in inner.inputs]
    body.outputs = [local.get(name, name) for name in body.outputs]
    body.declared = {local.get(name, name): kind for name, kind in body.declared.items()}
    body.operations[:0] = [Operation(own, "Constant", [], [own], {"value": constants[n]}) for n, own in local.items()]


def written_opset(model: Model) -> int:
    if opset := model.target_opset or required_opset(model):
        return opset
    rounds_up = any(operation.attrs.get("ceil_mode") for operation in model.operations())
    return max(model.opset, INFERENCE_OPSET) if rounds_up else model.opset


def _value_info(name: str, kind: TensorType) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=name, type=kind.to_proto() if kind.dtype is not None or kind.container else None)


def declare_outputs(proto: onnx.ModelProto, model: Model) -> None:
    """Gives each output its type.

    A size on which onnx's inference differs from netconv's is left open, since checkers and engines compare them.
    """
    inferred = onnx.shape_inference.infer_shapes(proto).graph.output
    for tensor, info, theirs in zip(model.graph.outputs, proto.graph.output, inferred, strict=True):
        if tensor.dtype is None:
            info.CopyFrom(info if info.HasField("type") else theirs)
            continue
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
    """Finds an output's rank, which ONNX requires, by binding the model at likely sizes."""
    inputs = model.graph.inputs
    shapes = {t.name: tuple(dim if isinstance(dim, int) else _TRIAL_SIZE for dim in t.shape or ()) for t in inputs}
    if all(tensor.shape is not None for tensor in inputs):
        with contextlib.suppress(NetconvError):
            binding = Binder(model, {node.op for node in model.graph.nodes}).bind(shapes)
            return (None,) * len(binding.tensors[output].shape)
    return None
