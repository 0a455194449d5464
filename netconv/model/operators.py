"""One ONNX operator at a time: its schema, attributes, output types and value. All come from `onnx`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np
import onnx

from netconv.model.categories import REDUCTIONS
from netconv.model.errors import NetconvError
from netconv.model.types import Array, TensorType, static_shape

OLDEST_OPSET = 21

# Below opset 22, shape inference counts a ceil_mode pooling window that starts in the padding,
# which no engine computes. Opset 22 otherwise only adds element types.
INFERENCE_OPSET = 22

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

# Operators that read their input's shape, and not its elements.
SHAPE_READERS = frozenset({"Shape", "Size"})

# Positions of the inputs whose values decide an output's shape, or how the operator is laid out.
STRUCTURAL_INPUTS: Mapping[str, tuple[int, ...]] = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "ConstantOfShape": (0,),
    "CumProd": (1,),
    "CumSum": (1,),
    "DFT": (1, 2),
    "Dropout": (2,),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "If": (0,),
    "MaxUnpool": (2,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
    **dict.fromkeys(REDUCTIONS, (1,)),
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
        if op == "If":
            attrs = {name: Subgraph.from_proto(graph) for name, graph in attrs.items()}
        return cls(proto.name, op, list(proto.input), list(proto.output), attrs)

    @classmethod
    def of(cls, node: Any) -> Self:
        """The operation that a graph's node performs."""
        inputs, outputs = ([tensor.name for tensor in side] for side in (node.inputs, node.outputs))
        return cls(node.name, node.op, inputs, outputs, node.attrs)

    def to_proto(self, opset: int) -> onnx.NodeProto:
        domain, _, op = self.op.rpartition(".")
        inputs = self.inputs[:1] if self.op == "If" else self.inputs
        proto = onnx.helper.make_node(op, inputs, self.outputs, self.name, domain=domain or None)
        schema = schema_of(self.op, opset)
        declared = schema.attributes if schema else {}
        for name, value in sorted(self.attrs.items()):
            if isinstance(value, np.ndarray):
                value = onnx.numpy_helper.from_array(value)
            elif isinstance(value, Subgraph):
                value = value.to_proto(opset, self.inputs[1:])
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
        if self.op == "If":
            self._check_branches(opset)
        if any(attribute.type == attribute.type.GRAPH for attribute in schema.attributes.values()):
            return  # out of its graph, the checker would miss the names that a subgraph reads
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
        try:
            onnx.checker.check_node(self.to_proto(opset), context)
        except (onnx.checker.ValidationError, TypeError, ValueError) as error:
            raise self.error(str(error).splitlines()[0]) from error

    def _check_branches(self, opset: int) -> None:
        if set(self.attrs) != {"then_branch", "else_branch"} or not self.inputs:
            raise self.error("it needs a condition, a then_branch and an else_branch.")
        for name, branch in self.attrs.items():
            defined = {"", *branch.inputs}
            for operation in branch.operations:
                operation.check(opset)
                if not defined.issuperset(operation.inputs):
                    raise self.error(f"its {name} reads {min(set(operation.inputs) - defined)!r} before defining it.")
                defined.update(operation.outputs)
            sizes = (len(branch.inputs) + 1, len(branch.outputs))
            if sizes != (len(self.inputs), len(self.outputs)) or not defined.issuperset(branch.outputs):
                raise self.error(f"the inputs or outputs of its {name} do not match its own.")

    def infer(self, opset: int, types: Mapping[str, TensorType], values: Mapping[str, Array]) -> dict[str, TensorType]:
        """Output types by name, as far as input `types` and the known `values` decide them."""
        opset = max(opset, INFERENCE_OPSET)
        schema = schema_of(self.op, opset)
        if schema is None:
            return {}
        values = {name: self._strict_form(name, v) for name, v in values.items() if v.size <= SMALL_TENSOR}
        types = {**types, **{name: TensorType.of(value) for name, value in values.items()}}
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema,
                self.to_proto(opset),
                {name: kind.to_proto() for name, kind in types.items()},
                {name: onnx.numpy_helper.from_array(value) for name, value in values.items()},
                opset_imports=[onnx.helper.make_opsetid("", opset)],
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            given = ", ".join(str(types[name]) for name in self.inputs if name)
            raise self.error(f"it cannot take {given}. {str(error).splitlines()[0]}") from error
        results = {name: TensorType.from_proto(proto) for name, proto in inferred.items()}
        if self.op == "Resize" and (scales := values.get("".join(self.inputs[2:3]))) is not None and scales.size:
            return {self.outputs[0]: self._scaled(types[self.inputs[0]], scales)}
        return results

    def _scaled(self, x: TensorType, scales: Array) -> TensorType:
        """In float32, as engines do it: 10 * 0.7 is then 7, where the onnx package gets 6."""
        shape = list(x.shape or ())
        for axis, scale in zip(self.attrs.get("axes") or range(len(shape)), scales, strict=True):
            shape[axis] = int(np.float32(shape[axis]) * scale)
        return TensorType(x.dtype, tuple(shape))

    def _strict_form(self, name: str, value: Array) -> Array:
        """Forms that exporters write and engines run, but that the onnx package rejects."""
        if value.size == 1 and (self.op == "Range" or (self.op.startswith("Cum") and self.inputs[1] == name)):
            return value.reshape(())
        return value.astype(np.int64) if self.op == "Pad" and self.inputs[3:] == [name] else value

    def evaluate(self, opset: int, values: Mapping[str, Array]) -> dict[str, Array]:
        """Output values by name, on the host. Only for weights and shapes, never for the user's data."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and many models never need it

        names = [name for name in self.outputs if name]
        values = {name: self._strict_form(name, value) for name, value in values.items()}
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
        arrays = {name: np.asarray(result) for name, result in zip(names, results, strict=True)}
        for name, kind in self.infer(opset, {n: TensorType.of(v) for n, v in values.items()}, values).items():
            if static_shape(kind.shape) not in (None, arrays[name].shape):
                raise self.error(f"ONNX's reference gives {TensorType.of(arrays[name])} for it, and its rules {kind}.")
            arrays[name] = arrays[name].astype(kind.dtype or arrays[name].dtype, copy=False)
        return arrays


@dataclass
class Subgraph:
    """A branch of an If, or the body of an operator that ONNX defines as a function.

    In a model, an If lists everything that its branches read as further inputs, so that passes see those
    readers. `inputs` has the branch's own names for them, and "" for those that only the other reads.
    """

    inputs: list[str]
    operations: list[Operation]
    outputs: list[str]

    @classmethod
    def from_proto(cls, proto: onnx.GraphProto) -> Self:
        constants = [
            Operation("", "Constant", [], [tensor.name], {"value": onnx.numpy_helper.to_array(tensor)})
            for tensor in proto.initializer
        ]
        return cls([], constants + list(map(Operation.from_proto, proto.node)), [info.name for info in proto.output])

    def to_proto(self, opset: int, arguments: Sequence[str]) -> onnx.GraphProto:
        outer = {own: name for own, name in zip(self.inputs, arguments, strict=False) if own}
        nodes = [
            replace(each, inputs=[outer.get(n, n) for n in each.inputs]).to_proto(opset) for each in self.operations
        ]
        # A subgraph may not return a tensor from outside as it is.
        nodes += [onnx.helper.make_node("Identity", [outer[n]], [f"{n}/branch"]) for n in self.outputs if n in outer]
        outputs = [f"{name}/branch" if name in outer else name for name in self.outputs]
        return onnx.helper.make_graph(nodes, "branch", [], list(map(onnx.helper.make_empty_tensor_value_info, outputs)))


def constant_of(attrs: Mapping[str, Any]) -> Array:
    """The value of a Constant operator."""
    ((name, value),) = attrs.items()
    dtypes: dict[str, type] = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(value, dtypes.get(name.rstrip("s")))


def read_shape(op: str, attrs: Mapping[str, Any], shape: Sequence[int]) -> Array:
    """The value of a Shape or Size operator."""
    if op == "Size":
        return np.array(np.prod(shape, dtype=np.int64))
    return np.array(shape[attrs.get("start", 0) : attrs.get("end")], np.int64)
