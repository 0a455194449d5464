"""Gives every tensor its concrete shape, for one set of input shapes.

Weights and shape arithmetic are evaluated here, on the host. What remains is a list of steps
for the device.
"""

import math
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
import onnx

from netconv.model.errors import NetconvError, UnsupportedError
from netconv.model.functions import function_body
from netconv.model.graph import Model
from netconv.model.limits import MOST_ELEMENTS, check_generated
from netconv.model.node import Constant, Node
from netconv.model.operation import Operation, Subgraph, nested
from netconv.model.ops.record import Call, Kind, Known
from netconv.model.ops.table import record_of
from netconv.model.rules import evaluate, output_types
from netconv.model.schemas import schema_of
from netconv.model.types import (
    DEVICE_TYPES,
    SMALL_TENSOR,
    UNKNOWN,
    Array,
    DType,
    Shape,
    TensorType,
    shape_text,
    static_shape,
    type_name,
)

_MOST_EXPANSION = 16  # 8-bit weights that are widened, scaled and transposed


class ValueNeededError(NetconvError):
    """Shapes alone do not bind the model."""


class Origin(IntEnum):
    """The most variable thing that a tensor's value depends on."""

    WEIGHTS = 0
    SHAPES = 1
    KERNELS = 2  # constants, through an operator that only a kernel computes
    DATA = 3


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: Shape
    origin: Origin
    value: Array | None = None
    producer: "Step | None" = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """An input that decides a shape has a value too, but arithmetic on it stays on the device."""
        return self.value is not None and self.origin <= Origin.SHAPES


@dataclass(eq=False)
class Step:
    operation: Operation
    attrs: Mapping[str, Any]  # with ONNX's defaults
    inputs: list[Tensor | None]
    outputs: list[Tensor | None] = field(default_factory=list)

    @property
    def op(self) -> str:
        return self.operation.op

    @property
    def result(self) -> Tensor:
        """The first output."""
        assert self.outputs[0] is not None
        return self.outputs[0]

    def input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def output(self, position: int) -> Tensor | None:
        return self.outputs[position] if position < len(self.outputs) else None

    def value(self, position: int) -> Array | None:
        """The value of a structural input, or None if it is omitted."""
        tensor = self.input(position)
        return None if tensor is None else tensor.value

    def integers(self, position: int) -> list[int]:
        """A structural input as a list, which is empty if the input is omitted."""
        value = self.value(position)
        return [] if value is None else [int(item) for item in value.ravel()]

    def call(self) -> Call:
        outputs = [TensorType.of(tensor) if tensor else UNKNOWN for tensor in self.outputs]
        return Call(self.op, self.attrs, _known(self), outputs)

    def data_inputs(self) -> list[Tensor]:
        structural = record_of(self.op).structural
        return [t for position, t in enumerate(self.inputs) if t is not None and position not in structural]


@dataclass
class Binding:
    tensors: dict[str, Tensor]
    steps: dict[str, list[Step]] = field(default_factory=dict)  # by node name
    inputs_read: set[str] = field(default_factory=set)  # the binding holds only for their given values

    def call(self, node: Node, opset: int) -> Call:
        """The node as its operator's rules see it. Constants that are newer than the binding count too."""
        inputs = [
            Known.of(t.values) if isinstance(t, Constant) else _as_known(self.tensors.get(t.name)) for t in node.inputs
        ]
        outputs = [TensorType.of(self.tensors[tensor.name]) if tensor.name else UNKNOWN for tensor in node.outputs]
        return Call(node.op, Operation.of(node).attributes(opset), inputs, outputs)


class Binder:
    """Binds one model again and again, evaluating what depends on weights alone only once."""

    def __init__(self, model: Model, device_operators: Collection[str]) -> None:
        self._model = model
        self._device_operators = device_operators
        self._weights = model.constants()
        self._derived_weights: dict[str, Array] = {}

    def bind(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Array] | None = None, *, host_limit: int = SMALL_TENSOR
    ) -> Binding:
        """A value that follows from the shapes is left to the device if it has over `host_limit` elements."""
        tensors = {n: Tensor(n, v.dtype, v.shape, Origin.WEIGHTS, v) for n, v in self._weights.items()}
        for given in self._model.graph.inputs:
            if given.dtype is None:
                raise UnsupportedError(f"The input {given.name!r} is a {TensorType.of(given)}, which is not supported.")
            tensors[given.name] = Tensor(given.name, given.dtype, shapes[given.name], Origin.DATA)
        walk = _Walk(self._model.opset, self._device_operators, self._derived_weights, values or {}, host_limit)
        walk.stored_bytes = sum(weights.nbytes for weights in self._weights.values())
        binding = Binding(tensors, inputs_read=walk.inputs_read)
        for node in self._model.graph.nodes:
            binding.steps[node.name] = walk.bind(Operation.of(node), _Scope(tensors))
        return binding


@dataclass
class _Scope:
    """The tensors that a graph, branch or function body can name."""

    tensors: MutableMapping[str, Tensor]
    prefix: str = ""
    exported: Mapping[str, str] = field(default_factory=dict)
    least_origin: Origin = Origin.WEIGHTS

    def unique_name(self, name: str) -> str:
        return self.exported.get(name, self.prefix + name)


@dataclass
class _Walk:
    opset: int
    device_operators: Collection[str]
    derived_weights: dict[str, Array]
    input_values: Mapping[str, Array]
    host_limit: int
    inputs_read: set[str] = field(default_factory=set)
    stored_bytes: int = 0
    evaluated_bytes: int = 0

    def bind(self, operation: Operation, scope: _Scope) -> list[Step]:
        """Adds the operation's outputs to the scope, and returns the steps that compute them."""
        inputs, record = [scope.tensors[name] if name else None for name in operation.inputs], record_of(operation.op)
        step = Step(operation, operation.attributes(self.opset), inputs)
        for position in record.structural:
            if (tensor := step.input(position)) is not None:
                self._demand(tensor, operation)
        if step.op == "CastLike" and step.inputs[1]:  # it reads its second input's type alone
            to = onnx.helper.np_dtype_to_tensor_dtype(step.inputs[1].dtype)
            cast = Operation(
                operation.name, "Cast", operation.inputs[:1], operation.outputs, operation.attrs | {"to": to}
            )
            return self.bind(cast, scope)
        origin = max([scope.least_origin, *(tensor.origin for tensor in step.inputs if tensor)])
        origin = {Kind.SHAPE_READER: Origin.SHAPES, Kind.RANDOM: Origin.DATA}.get(record.kind, origin)
        if schema_of(step.op, self.opset) is None:
            raise operation.error("it is not a standard ONNX operator.", UnsupportedError)
        if record.kind == Kind.LOOP:
            raise operation.error("it needs a loop, which is not supported.", UnsupportedError)
        if step.op == "If":
            return self._take_branch(step, scope)
        if step.op not in self.device_operators and (origin == Origin.DATA or not record.evaluate):
            body = function_body(operation, self.opset, _input_types(step))
            if body and (origin == Origin.DATA or not _has_loop(body)):
                # A body is written for these input types, so even its constants may follow the shapes.
                return self._inline(step, scope, body, step.inputs, "body", Origin.SHAPES)
        self._create_outputs(step, scope, origin)
        return [step]

    def _take_branch(self, step: Step, scope: _Scope) -> list[Step]:
        name = "then_branch" if step.integers(0) == [1] else "else_branch"
        return self._inline(step, scope, step.attrs[name], step.inputs[1:], name, scope.least_origin)

    def _inline(
        self, step: Step, scope: _Scope, body: Subgraph, arguments: Sequence[Tensor | None], label: str, least: Origin
    ) -> list[Step]:
        results = [(own, name) for own, name in zip(body.outputs, step.operation.outputs, strict=False) if name]
        given = {own: tensor for own, tensor in zip(body.parameters + body.captured, arguments, strict=False) if tensor}
        prefix = f"{scope.unique_name(results[0][1])}\0{label}\0"
        # A function's last layers write the outputs themselves, so that those can lie in an in-place Concat.
        exported = {own: scope.unique_name(name) for own, name in results if step.op != "If"}
        inner = _Scope(ChainMap(given, scope.tensors), prefix, exported, least)
        omitted = set(body.parameters) - set(given)
        steps = []
        for operation in body.operations:
            inputs = ["" if name in omitted else name for name in operation.inputs]
            steps += self.bind(replace(operation, name=step.operation.name, inputs=inputs), inner)
        for own, name in results:
            if inner.tensors[own].name == scope.unique_name(name):
                scope.tensors[name] = inner.tensors[own]
            else:
                # Which branch gives the value can change with the shapes, even if both give weights.
                link = _Scope({"in": inner.tensors[own]}, "", {"out": scope.unique_name(name)}, Origin.SHAPES)
                steps += self.bind(Operation(step.operation.name, "Identity", ["in"], ["out"]), link)
                scope.tensors[name] = link.tensors["out"]
        return steps

    def _create_outputs(self, step: Step, scope: _Scope, origin: Origin) -> None:
        operation = step.operation
        named = zip(operation.outputs, output_types(operation, self.opset, _known(step)), strict=True)
        types = {name: kind for name, kind in named if name}
        sizes = [_checked_size(step, shape) for t in types.values() if (shape := static_shape(t.shape)) is not None]
        dtypes = {kind.dtype for kind in (*types.values(), *_input_types(step).values()) if kind.dtype}
        has_kernel = step.op in self.device_operators and all(type_name(dtype) in DEVICE_TYPES for dtype in dtypes)
        if origin < Origin.DATA and has_kernel and not record_of(step.op).evaluate:
            origin = Origin.KERNELS
        elif origin == Origin.KERNELS and not has_kernel:
            origin = Origin.SHAPES
        is_large = max(sizes + [tensor.size for tensor in step.inputs if tensor], default=0) > self.host_limit
        is_for_device = is_large and has_kernel and len(sizes) == len(types)
        values: Mapping[str, Array] = {}
        if origin == Origin.WEIGHTS or (origin == Origin.SHAPES and not is_for_device):
            self.evaluated_bytes += sum(sizes) * max((np.dtype(t.dtype).itemsize for t in types.values()), default=0)
            what = f"Layer {operation.name!r} ({operation.op}) and the constants computed before it"
            check_generated(self.evaluated_bytes, what, _MOST_EXPANSION * self.stored_bytes)
            values = self._derived(step, scope) if origin == Origin.WEIGHTS else self._evaluate(step, operation)
        for name, kind in types.items():
            kind = TensorType.of(values[name]) if name in values else kind
            if kind.dtype is None or (shape := static_shape(kind.shape)) is None:
                raise operation.error("its output shape is not known before it runs.", UnsupportedError)
            scope.tensors[name] = Tensor(scope.unique_name(name), kind.dtype, shape, origin, values.get(name), step)
        step.outputs = [scope.tensors[name] if name else None for name in operation.outputs]

    def _derived(self, step: Step, scope: _Scope) -> dict[str, Array]:
        names = {name: scope.unique_name(name) for name in step.operation.outputs if name}
        if not self.derived_weights.keys() >= set(names.values()):
            self.derived_weights.update((names[n], value) for n, value in self._evaluate(step, step.operation).items())
        return {name: self.derived_weights[unique] for name, unique in names.items()}

    def _evaluate(self, step: Step, reader: Operation) -> dict[str, Array]:
        for tensor in _values_read(step):
            self._demand(tensor, reader)
        return evaluate(step.operation, self.opset, _known(step))

    def _demand(self, wanted: Tensor, reader: Operation) -> Array:
        """Evaluates a tensor, and what it needs, without recursing."""
        pending = [wanted]
        while pending:
            tensor = pending[-1]
            if tensor.value is not None:
                pending.pop()
            elif tensor.producer is None:
                tensor.value = self._input_value(tensor, reader)
            elif missing := [t for t in _values_read(tensor.producer) if t.value is None]:
                pending.extend(missing)
            else:
                values = self._evaluate(tensor.producer, reader)
                for name, output in zip(tensor.producer.operation.outputs, tensor.producer.outputs, strict=True):
                    if output is not None:
                        output.value = values[name]
        assert wanted.value is not None
        return wanted.value

    def _input_value(self, tensor: Tensor, reader: Operation) -> Array:
        if len(tensor.shape) > 1 or tensor.size > SMALL_TENSOR:
            raise reader.error(f"its shape depends on the data in {tensor.name!r}.", UnsupportedError)
        if tensor.name not in self.input_values:
            raise reader.error(f"its shape depends on the value of the input {tensor.name!r}.", ValueNeededError)
        self.inputs_read.add(tensor.name)
        return self.input_values[tensor.name].copy()


def _values_read(step: Step) -> list[Tensor]:
    return [] if record_of(step.op).kind == Kind.SHAPE_READER else [tensor for tensor in step.inputs if tensor]


def _as_known(tensor: Tensor | None) -> Known | None:
    return Known(TensorType(tensor.dtype, tensor.shape), tensor.value) if tensor else None


def _known(step: Step) -> list[Known | None]:
    return list(map(_as_known, step.inputs))


def _has_loop(body: Subgraph) -> bool:
    return any(record_of(operation.op).kind == Kind.LOOP for operation in nested(body.operations))


def _input_types(step: Step) -> dict[str, TensorType]:
    return {name: TensorType.of(t) for name, t in zip(step.operation.inputs, step.inputs, strict=True) if t}


def _checked_size(step: Step, shape: Shape) -> int:
    size = math.prod(shape)
    if size > MOST_ELEMENTS:
        raise step.operation.error(
            f"its output {shape_text(shape)} has more than {MOST_ELEMENTS:,} elements.", NetconvError
        )
    return size
