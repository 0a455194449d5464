"""Gives every tensor its concrete shape, for one set of input shapes.

Weights and shape arithmetic are evaluated here, on the host. What remains is a list of steps
for the device.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from netconv.model.errors import NetconvError, UnsupportedError
from netconv.model.graph import Model
from netconv.model.operators import (
    RANDOM_OPERATORS,
    SHAPE_READERS,
    SMALL_TENSOR,
    STRUCTURAL_INPUTS,
    Operation,
    default_attributes,
    read_shape,
)
from netconv.model.types import Array, DType, Shape, TensorType, shape_text, static_shape

# Kernels index with 32-bit integers.
MOST_ELEMENTS = 2**31 - 1


class Origin(IntEnum):
    """The most variable thing that a tensor's value depends on."""

    WEIGHTS = 0
    SHAPES = 1
    DATA = 2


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
        return self.value is not None and self.origin < Origin.DATA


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

    def data_inputs(self) -> list[Tensor]:
        structural = STRUCTURAL_INPUTS.get(self.op, ())
        return [t for position, t in enumerate(self.inputs) if t is not None and position not in structural]


@dataclass
class Binding:
    tensors: dict[str, Tensor]
    steps: dict[str, list[Step]] = field(default_factory=dict)  # by node name
    inputs_read: set[str] = field(default_factory=set)  # the binding holds only for their given values


class Binder:
    """Binds one model again and again, evaluating what depends on weights alone only once."""

    def __init__(self, model: Model, device_operators: Collection[str]) -> None:
        self._model = model
        self._device_operators = device_operators
        self._weights = model.constants()
        self._derived_weights: dict[str, Array] = {}

    def bind(self, shapes: Mapping[str, Shape], values: Mapping[str, Array] | None = None) -> Binding:
        tensors = {n: Tensor(n, v.dtype, v.shape, Origin.WEIGHTS, v) for n, v in self._weights.items()}
        for given in self._model.graph.inputs:
            tensors[given.name] = Tensor(given.name, given.dtype, shapes[given.name], Origin.DATA)
        walk = _Walk(self._model.opset, self._device_operators, self._derived_weights, values or {})
        binding = Binding(tensors, inputs_read=walk.inputs_read)
        for node in self._model.graph.nodes:
            binding.steps[node.name] = walk.bind(Operation.of(node), tensors)
        return binding


@dataclass
class _Walk:
    opset: int
    device_operators: Collection[str]
    derived_weights: dict[str, Array]
    input_values: Mapping[str, Array]
    inputs_read: set[str] = field(default_factory=set)

    def bind(self, operation: Operation, tensors: dict[str, Tensor]) -> list[Step]:
        """Adds the operation's outputs to `tensors`, and returns the steps that compute them."""
        attrs = {**default_attributes(operation.op, self.opset), **operation.attrs}
        step = Step(operation, attrs, [tensors[name] if name else None for name in operation.inputs])
        for position in STRUCTURAL_INPUTS.get(step.op, ()):
            if (tensor := step.input(position)) is not None:
                self._demand(tensor, operation)
        self._create_outputs(step)
        tensors.update((tensor.name, tensor) for tensor in step.outputs if tensor is not None)
        return [step]

    def _create_outputs(self, step: Step) -> None:
        inputs = [tensor for tensor in step.inputs if tensor is not None]
        origin = max((tensor.origin for tensor in inputs), default=Origin.WEIGHTS)
        if step.op in SHAPE_READERS:
            origin = Origin.SHAPES
        elif step.op in RANDOM_OPERATORS:
            origin = Origin.DATA
        types = step.operation.infer(
            self.opset,
            {tensor.name: TensorType.of(tensor) for tensor in inputs},
            {tensor.name: tensor.value for tensor in inputs if tensor.value is not None},
        )
        names = [name for name in step.operation.outputs if name]
        shapes = {name: static_shape(types[name].shape) if name in types else None for name in names}
        sizes = [_checked_size(step, shape) for shape in shapes.values() if shape is not None]
        resolved = len(sizes) == len(names)
        is_small = resolved and max(sizes + [tensor.size for tensor in inputs], default=0) <= SMALL_TENSOR
        values: Mapping[str, Array] = {}
        if origin == Origin.WEIGHTS:
            if names[0] not in self.derived_weights:
                self.derived_weights.update(self._evaluate(step, step.operation))
            values = self.derived_weights
        elif origin == Origin.SHAPES and (is_small or not resolved or step.op not in self.device_operators):
            values = self._evaluate(step, step.operation)
        for name in step.operation.outputs:
            if not name:
                step.outputs.append(None)
            elif name in values:
                value = values[name]
                step.outputs.append(Tensor(name, value.dtype, value.shape, origin, value, step))
            elif (shape := shapes[name]) is not None and (dtype := types[name].dtype) is not None:
                step.outputs.append(Tensor(name, dtype, shape, origin, None, step))
            else:
                raise step.operation.error("its output shape is not known before it runs.", UnsupportedError)

    def _evaluate(self, step: Step, reader: Operation) -> dict[str, Array]:
        if step.op in SHAPE_READERS:
            assert step.inputs[0] is not None
            return {step.operation.outputs[0]: read_shape(step.op, step.attrs, step.inputs[0].shape)}
        values = {tensor.name: self._demand(tensor, reader) for tensor in step.inputs if tensor is not None}
        return step.operation.evaluate(self.opset, values)

    def _demand(self, wanted: Tensor, reader: Operation) -> Array:
        """Evaluates a tensor, and what it needs, without recursing."""
        pending = [wanted]
        while pending:
            tensor = pending[-1]
            if tensor.value is not None:
                pending.pop()
            elif tensor.producer is None:
                tensor.value = self._input_value(tensor, reader)
            elif missing := [t for t in tensor.producer.inputs if t is not None and t.value is None]:
                pending.extend(missing)
            else:
                values = self._evaluate(tensor.producer, reader)
                for output in filter(None, tensor.producer.outputs):
                    output.value = values[output.name]
        assert wanted.value is not None
        return wanted.value

    def _input_value(self, tensor: Tensor, reader: Operation) -> Array:
        if len(tensor.shape) > 1 or tensor.size > SMALL_TENSOR:
            raise reader.error(f"its shape depends on the data in {tensor.name!r}.", UnsupportedError)
        if tensor.name not in self.input_values:
            raise reader.error(f"its shape depends on the value of the input {tensor.name!r}.")
        self.inputs_read.add(tensor.name)
        return self.input_values[tensor.name].copy()


def _checked_size(step: Step, shape: Shape) -> int:
    size = math.prod(shape)
    if size > MOST_ELEMENTS:
        raise step.operation.error(
            f"its output {shape_text(shape)} has more than {MOST_ELEMENTS:,} elements.", NetconvError
        )
    return size
