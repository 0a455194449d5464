"""One ONNX operator at a time: its schema, attributes, output types and value. All come from `onnx`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
import onnx

from netconv.model.errors import NetconvError
from netconv.model.types import Array, TensorType

OLDEST_OPSET = 21

# Below opset 22, shape inference counts a ceil_mode pooling window that starts in the padding,
# which no engine computes. Opset 22 otherwise only adds element types.
INFERENCE_OPSET = 22

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

# Operators that read their input's shape, and not its elements.
SHAPE_READERS = frozenset({"Shape", "Size"})

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

# Positions of the inputs whose values decide an output's shape, or how the operator is laid out.
STRUCTURAL_INPUTS: Mapping[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Dropout": (2,),
    "Expand": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "Unsqueeze": (1,),
    **{f"Reduce{kind}": (1,) for kind in _REDUCTIONS},
}

# Shapes, axes and pads are never longer than this. Anything longer is treated as weights or data.
SMALL_TENSOR = 1024


@cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    """None for an operator outside ONNX's default domain, whose `op` is written `domain.Name`."""
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


@cache
def default_attributes(op: str, opset: int) -> Mapping[str, Any]:
    schema = schema_of(op, opset)
    declared = schema.attributes.items() if schema else ()
    return {name: attribute_value(attr.default_value) for name, attr in declared if attr.default_value.name}


def attribute_value(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if proto.type == proto.STRING:
        return value.decode()
    if proto.type == proto.STRINGS:
        return [item.decode() for item in value]
    return onnx.numpy_helper.to_array(value) if proto.type == proto.TENSOR else value


@dataclass
class Operation:
    """A node apart from any graph. An omitted optional input or output is named ""."""

    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_proto(cls, proto: onnx.NodeProto) -> Self:
        op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        attrs = {attribute.name: attribute_value(attribute) for attribute in proto.attribute}
        return cls(proto.name, op, list(proto.input), list(proto.output), attrs)

    @classmethod
    def of(cls, node: Any) -> Self:
        """The operation that a graph's node performs."""
        inputs, outputs = ([tensor.name for tensor in side] for side in (node.inputs, node.outputs))
        return cls(node.name, node.op, inputs, outputs, node.attrs)

    def to_proto(self, opset: int) -> onnx.NodeProto:
        domain, _, op = self.op.rpartition(".")
        proto = onnx.helper.make_node(op, self.inputs, self.outputs, self.name, domain=domain or None)
        schema = schema_of(self.op, opset)
        declared = schema.attributes if schema else {}
        for name, value in sorted(self.attrs.items()):
            if isinstance(value, np.ndarray):
                value = onnx.numpy_helper.from_array(value)
            # An empty list does not tell its own type.
            kind: Any = declared[name].type if value == [] and name in declared else None
            proto.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
        return proto

    def error(self, problem: object, kind: type[NetconvError] = NetconvError) -> NetconvError:
        return kind(f"Layer {self.name!r} ({self.op}): {problem}")

    def check(self, opset: int) -> None:
        """Refuses operand counts and attributes that the operator does not have."""
        schema = schema_of(self.op, opset)
        if schema is None:
            return
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
        try:
            onnx.checker.check_node(self.to_proto(opset), context)
        except (onnx.checker.ValidationError, TypeError, ValueError) as error:
            raise self.error(str(error).splitlines()[0]) from error

    def infer(self, opset: int, types: Mapping[str, TensorType], values: Mapping[str, Array]) -> dict[str, TensorType]:
        """Output types by name, as far as input `types` and the known `values` decide them."""
        opset = max(opset, INFERENCE_OPSET)
        schema = schema_of(self.op, opset)
        if schema is None:
            return {}
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema,
                self.to_proto(opset),
                {name: kind.to_proto() for name, kind in types.items()},
                {
                    name: onnx.numpy_helper.from_array(value)
                    for name, value in values.items()
                    if value.size <= SMALL_TENSOR
                },
                opset_imports=[onnx.helper.make_opsetid("", opset)],
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            given = ", ".join(str(types[name]) for name in self.inputs if name)
            raise self.error(f"it cannot take {given}. {str(error).splitlines()[0]}") from error
        return {name: TensorType.from_proto(proto) for name, proto in inferred.items()}

    def evaluate(self, opset: int, values: Mapping[str, Array]) -> dict[str, Array]:
        """Output values by name, on the host. Only for weights and shapes, never for the user's data."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and many models never need it

        names = [name for name in self.outputs if name]
        graph = onnx.helper.make_graph(
            [self.to_proto(opset)],
            "operation",
            [onnx.helper.make_value_info(name, TensorType.of(v).to_proto()) for name, v in values.items()],
            [onnx.helper.make_empty_tensor_value_info(name) for name in names],
        )
        try:
            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(values))
        except Exception as error:  # the reference operators raise whatever NumPy does
            raise self.error(f"its constant inputs cannot be evaluated: {error.__cause__ or error}") from error
        return {name: np.asarray(result) for name, result in zip(names, results, strict=True)}


def read_shape(op: str, attrs: Mapping[str, Any], shape: Sequence[int]) -> Array:
    """The value of a Shape or Size operator."""
    if op == "Size":
        return np.array(np.prod(shape, dtype=np.int64))
    return np.array(shape[attrs.get("start", 0) : attrs.get("end")], np.int64)
