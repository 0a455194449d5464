"""A layer apart from any graph, and the subgraphs that it may hold."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, Self
from urllib.parse import quote, unquote

import numpy as np
import onnx

from netconv.base.errors import NetconvError, gist
from netconv.ir.fusion import Fusion
from netconv.ir.ops.own_schemas import own_operator_problem
from netconv.ir.ops.record import Attributes, Known
from netconv.ir.schemas import attribute_proto, default_attributes, schema_of
from netconv.ir.types import UNKNOWN, TensorType

_LISTED = "#"


def op_name(domain: str, op_type: str) -> str:
    """Returns a model's name for an operator: `Relu`, or `com.microsoft.Gelu` outside the default domain."""
    op_type = quote(op_type, safe=":")  # so that it holds no "@"
    return op_type.replace(".", "%2E") if domain in ("", "ai.onnx") else f"{domain}.{op_type.replace('.', '%2E')}"


def at_own_opset(op: str, opset: int) -> str:
    """Returns the name of an operator whose opset could not be upgraded, such as `Scan@8`."""
    return f"{op}@{opset}"


def own_opset(op: str) -> int | None:
    return int(version) if (version := op.rpartition(".")[2].partition("@")[2]).isdecimal() else None


@cache
def split_op(op: str) -> tuple[str, str]:
    """Splits an operator's name into ONNX's domain and type."""
    domain, _, op_type = op.rpartition(".")
    return domain, unquote(op_type.partition("@")[0])


def listed_subgraph(name: str, position: int) -> str:
    """Returns the key of one graph of an attribute that holds several. Such keys sort in order."""
    return f"{name}{_LISTED}{position:06}"


@dataclass
class Operation:
    """A layer that refers to its tensors by name.

    An omitted optional input or output has an empty name. What its subgraphs read follows its own inputs.
    """

    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    fusion: Fusion | None = None  # of the fused group that it is in

    @classmethod
    def of(cls, node: Any) -> Self:
        """Returns the operation that a graph's node performs."""
        inputs, outputs = ([tensor.name for tensor in side] for side in (node.inputs, node.outputs))
        return cls(node.name, node.op, inputs, outputs, node.attrs, node.fusion)

    @property
    def subgraphs(self) -> dict[str, "Subgraph"]:
        return subgraphs_in(self.attrs)

    @property
    def own_count(self) -> int:
        """The number of inputs that are the operator's own, and not captured by its subgraphs."""
        return len(self.inputs) - max((len(body.captured) for body in self.subgraphs.values()), default=0)

    def attributes(self, opset: int) -> Attributes:
        """Returns the attributes, completed by ONNX's defaults."""
        return {**default_attributes(self.op, opset), **self.attrs}

    def to_proto(self, opset: int) -> onnx.NodeProto:
        domain, op = split_op(self.op)
        own = self.own_count
        outputs = self.outputs if any(self.outputs) else []
        proto = onnx.helper.make_node(op, self.inputs[:own], outputs, self.name, domain=domain or None)
        schema = schema_of(self.op, opset)
        declared = schema.attributes if schema else {}
        for name, value in sorted(self.attrs.items()):
            if isinstance(value, Subgraph):
                value = value.to_proto(f"{self.name}/{name}", opset, self.inputs[own:])
            listed, _, position = name.partition(_LISTED)
            if not position:
                proto.attribute.append(attribute_proto(name, value, declared[name].type if name in declared else None))
            elif int(position):
                proto.attribute[-1].graphs.append(value)
            else:
                proto.attribute.append(onnx.helper.make_attribute(listed, [value]))
        return proto

    def error(self, problem: object, kind: type[NetconvError] = NetconvError) -> NetconvError:
        return kind(f"Layer {self.name!r} ({self.op}): {problem}")

    def check(self, opset: int) -> None:
        """Refuses operand counts and attributes that the operator does not have."""
        if self.op == "If" and (set(self.subgraphs) != {"then_branch", "else_branch"} or self.own_count != 1):
            raise self.error("it needs a condition, a then_branch and an else_branch.")
        for name, body in self.subgraphs.items():
            self._check_subgraph(name, body, opset)
        if problem := own_operator_problem(self.op, self.inputs, self.outputs, self.attrs):
            raise self.error(problem)
        if self.subgraphs or schema_of(self.op, opset) is None:
            return  # out of its graph, the checker would miss the names that a subgraph reads
        if isinstance(axis := self.attrs.get("axis"), int) and abs(axis) >= 2**31:  # onnx checks only its low bits
            raise self.error(f"no tensor has an axis {axis}.")
        form = (
            self.op,
            opset,
            fingerprint(self.attrs),
            *(tuple(map(bool, side)) for side in (self.inputs, self.outputs)),
        )
        if problem := _node_problem(Question(form, self, opset)):
            raise self.error(problem)

    def _check_subgraph(self, name: str, body: "Subgraph", opset: int) -> None:
        defined = {"", *body.parameters, *body.captured}
        for operation in body.operations:
            operation.check(opset)
            if not defined.issuperset(operation.inputs):
                raise self.error(f"its {name} reads {min(set(operation.inputs) - defined)!r} before defining it.")
            defined.update(operation.outputs)
        fits = 0 <= self.own_count == len(self.inputs) - len(body.captured) and defined.issuperset(body.outputs)
        if not fits or not self._suits(body):
            raise self.error(f"the inputs or outputs of its {name} do not match its own.")

    def _suits(self, body: "Subgraph") -> bool:
        """Tells whether a branch or a loop's body takes and gives as many values as this operator has for it."""
        takes, gives = len(body.parameters), len(body.outputs)
        if self.op == "If":
            return gives == len(self.outputs)
        if self.op == "Loop":  # the body also gives a condition
            return takes == max(2, self.own_count) and gives > max(takes - 2, len(self.outputs))
        if self.op == "Scan":
            scanned = self.attrs.get("num_scan_inputs", 0)
            return 0 < scanned <= min(takes, self.own_count) and gives >= max(takes - scanned, len(self.outputs))
        return self.op != "SequenceMap" or (takes == self.own_count and gives >= len(self.outputs))


@dataclass
class Subgraph:
    """A branch, a loop's body, or the body of an operator that ONNX defines as a function.

    In a model, a layer lists all that its subgraphs read from outside as further inputs, so that passes see those
    readers. `captured` has this subgraph's own names for them, and "" for those that only another reads.
    """

    operations: list[Operation]
    outputs: list[str]
    parameters: list[str] = field(default_factory=list)
    captured: list[str] = field(default_factory=list)
    declared: dict[str, TensorType] = field(default_factory=dict)  # of its parameters and outputs

    def layers(self) -> list[list[Operation]]:
        """Lists the groups in execution order."""
        groups = itertools.groupby(self.operations, lambda inner: inner.fusion or id(inner))
        return [list(group) for _, group in groups]

    def to_proto(self, name: str, opset: int, arguments: Sequence[str]) -> onnx.GraphProto:
        outer = {own: given for own, given in zip(self.captured, arguments, strict=True) if own}
        graph = onnx.GraphProto(name=name)
        for operation in self.operations:
            graph.node.append(replace(operation, inputs=[outer.get(n, n) for n in operation.inputs]).to_proto(opset))
        graph.input.extend(self._value_info(parameter, parameter) for parameter in self.parameters)
        for position, output in enumerate(self.outputs):
            # A subgraph may not return a tensor from outside as it is, nor one tensor twice.
            if output in outer or output in self.outputs[:position]:
                copy = f"{name}/output {position}"
                graph.node.append(onnx.helper.make_node("Identity", [outer.get(output, output)], [copy], copy))
                graph.output.append(self._value_info(copy, output))
            else:
                graph.output.append(self._value_info(output, output))
        return graph

    def _value_info(self, name: str, own: str) -> onnx.ValueInfoProto:
        kind = self.declared.get(own, UNKNOWN)
        return onnx.ValueInfoProto(name=name, type=None if kind == UNKNOWN else kind.to_proto())


@dataclass(frozen=True)
class Question:
    """A cacheable question to onnx about an operation. Networks repeat their blocks, so most keys come many times."""

    key: Hashable
    operation: Operation = field(compare=False)
    opset: int
    inputs: Sequence[Known | None] = field(default=(), compare=False)


@lru_cache(4096)
def _node_problem(question: Question) -> str | None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": question.opset}
    try:
        onnx.checker.check_node(replace(question.operation, name="").to_proto(question.opset), context)
    except (onnx.checker.ValidationError, TypeError, ValueError) as error:
        return gist(error)
    return None


def subgraphs_in(attrs: Attributes) -> dict[str, Subgraph]:
    return {name: value for name, value in attrs.items() if isinstance(value, Subgraph)}


def nested(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Yields the operations, each followed by those of its subgraphs."""
    for operation in operations:
        yield operation
        for body in operation.subgraphs.values():
            yield from nested(body.operations)


def fingerprint(value: Any) -> Hashable:
    """Returns a key that is equal for attributes or arrays with the same bits. No two subgraphs have the same."""
    if isinstance(value, dict):
        return frozenset((name, fingerprint(item)) for name, item in value.items())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, tuple(value.flat) if value.dtype.kind == "O" else value.tobytes()
    return object() if isinstance(value, Subgraph) else repr(value)
