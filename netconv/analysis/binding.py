"""Gives every tensor its concrete shape, for one set of input shapes.

Weights and shape arithmetic are evaluated here, on the host. What remains is a list of steps
for the device.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from netconv.analysis.bound import Binding, BoundTensor, Step
from netconv.analysis.dependence import Origin, output_origin
from netconv.analysis.partition.graph import Segment
from netconv.analysis.tables import Tables, tied_transposes
from netconv.base.errors import NetconvError, UnsupportedError
from netconv.base.limits import MOST_ELEMENTS, check_generated
from netconv.ir.functions import function_body, in_float32
from netconv.ir.graph import Model
from netconv.ir.node import Constant, lazy_constant
from netconv.ir.operation import Operation, Subgraph, nested
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.ops.record import Kind, Known
from netconv.ir.ops.table import record_of
from netconv.ir.rules import output_types
from netconv.ir.schemas import schema_of
from netconv.ir.size_arithmetic import evaluate_sizes, known_from, would_specialize
from netconv.ir.sizes.size import specialized, varies
from netconv.ir.types import (
    BFLOAT16,
    DEVICE_TYPES,
    SMALL_TENSOR,
    Array,
    Dimensions,
    Shape,
    TensorType,
    shape_text,
    static_shape,
    type_name,
)

_MOST_EXPANSION = 16  # 8-bit weights that are widened, scaled and transposed


# Asked for an input whose value decides a shape. Its elements may be sizes that vary.
InputValue = Callable[[str], Array | None]


# The name under which an InputValue is asked for the key of random operators: two integers that differ in each run.
RANDOM_KEY = "\0random key"


class ValueNeededError(NetconvError):
    """Shapes alone do not bind the model."""


class Binder:
    """Binds one model again and again, evaluating what depends on weights alone only once."""

    def __init__(self, model: Model, device_operators: Collection[str]) -> None:
        self._model = model
        self._device_operators = device_operators
        self._weights = [tensor for tensor in model.tensors() if isinstance(tensor, Constant)]
        self._derived_weights: dict[str, Known] = {}
        self._tables = Tables.of(model)
        self._tied = tied_transposes(model)

    def bind(
        self,
        shapes: Mapping[str, Shape],
        input_value: InputValue = lambda name: None,
        *,
        host_limit: int = SMALL_TENSOR,
    ) -> Binding:
        """Binds the whole model at these input shapes.

        A value that follows from the shapes is left to the device if it has over `host_limit` elements, or a
        varying number of them.
        """
        inputs = []
        for given in self._model.graph.inputs:
            if given.dtype is None:
                raise UnsupportedError(f"The input {given.name!r} is a {TensorType.of(given)}, which has no shape.")
            inputs.append(
                BoundTensor(
                    given.name,
                    given.dtype,
                    shapes[given.name] if given.name in shapes else _fixed(given.shape),
                    Origin.DATA,
                )
            )
        return self.bind_segment(Segment.whole(self._model), inputs, input_value, host_limit)

    def bind_segment(
        self, segment: Segment, inputs: Sequence[BoundTensor], input_value: InputValue, host_limit: int = SMALL_TENSOR
    ) -> Binding:
        tensors = {t.name: BoundTensor(t.name, t.dtype, t.shape, Origin.WEIGHTS, weights=t) for t in self._weights}
        tensors |= {tensor.name: tensor for tensor in inputs}
        walk = _Walk(self._model.opset, self._device_operators, self._derived_weights, input_value, host_limit)
        walk.stored_bytes = sum(math.prod(weights.shape) * weights.dtype.itemsize for weights in self._weights)
        walk.tied = self._tied
        walk.views = self._tables.transposed
        scope = _Scope(tensors, segment.scope)
        groups = [[(operation, walk.bind(operation, scope)) for operation in group] for group in segment.groups]
        return Binding(segment, tensors, groups, self._tables)


@dataclass
class _Scope:
    """The tensors that a graph, branch or function body can name."""

    tensors: MutableMapping[str, BoundTensor]
    prefix: str = ""
    exported: Mapping[str, str] = field(default_factory=dict)
    least_origin: Origin = Origin.WEIGHTS

    def unique_name(self, name: str) -> str:
        return self.exported.get(name, self.prefix + name)


@dataclass
class _Walk:
    opset: int
    device_operators: Collection[str]
    derived_weights: dict[str, Known]
    input_value: InputValue
    host_limit: int
    stored_bytes: int = 0
    evaluated_bytes: int = 0
    tied: Collection[str] = ()
    views: Collection[str] = ()

    def bind(self, operation: Operation, scope: _Scope) -> list[Step]:
        """Adds the operation's outputs to the scope, and returns the steps that compute them."""
        record = record_of(operation.op)
        inputs = [scope.tensors[name] if name else None for name in operation.inputs]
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
        origin = output_origin(step.op, [scope.least_origin, *(tensor.origin for tensor in step.inputs if tensor)])
        if schema_of(step.op, self.opset) is None and not record.result_type:
            raise operation.error("it is not a standard ONNX operator.", UnsupportedError)
        if record.kind == Kind.LOOP:
            raise operation.error("what it gives is not known before it runs.", UnsupportedError)
        if record.kind == Kind.RANDOM:
            step.key = [0, 0] if (key := self.input_value(RANDOM_KEY)) is None else list(key)
        if step.op == "If":
            return self._take_branch(step, scope)
        has_bfloat16 = any(tensor.dtype == BFLOAT16 for tensor in _values_read(step))
        if has_bfloat16 and origin == Origin.DATA and step.op != "Cast" and record.kind != Kind.VIEW:
            widened = in_float32(operation, self.opset, _input_types(step, _left_open))
            return self._inline(step, scope, widened, step.inputs, "float32", Origin.SHAPES)
        if step.op not in self.device_operators and (origin == Origin.DATA or not record.evaluate):
            types = (_input_types(step, size) for size in (_left_open, specialized))  # some bodies need their sizes
            body = next(filter(None, (function_body(operation, self.opset, kinds) for kinds in types)), None)
            if body and (origin == Origin.DATA or not _has_loop(body)):
                # A body is written for these input types, so even its constants may follow the shapes.
                return self._inline(step, scope, body, step.inputs, "body", Origin.SHAPES)
        self._create_outputs(step, scope, origin)
        return [step]

    def _take_branch(self, step: Step, scope: _Scope) -> list[Step]:
        name = "then_branch" if step.integers(0) == [1] else "else_branch"
        return self._inline(step, scope, step.attrs[name], step.inputs[1:], name, scope.least_origin)

    def _inline(
        self,
        step: Step,
        scope: _Scope,
        body: Subgraph,
        arguments: Sequence[BoundTensor | None],
        label: str,
        least: Origin,
    ) -> list[Step]:
        results = [(own, name) for own, name in zip(body.outputs, step.operation.outputs, strict=False) if name]
        given = {own: tensor for own, tensor in zip(body.parameters + body.captured, arguments, strict=False) if tensor}
        prefix = f"{scope.unique_name(results[0][1])}\0{label}\0"
        # A function's last layers write the outputs themselves, so that those can lie in an in-place Concat.
        exported = {own: scope.unique_name(name) for own, name in results if step.op != "If"}
        inner = _Scope(ChainMap(given, scope.tensors), prefix, exported, least)
        omitted = set(body.parameters) - set(given)
        steps = []
        for operation, head in ((operation, group[0]) for group in body.layers() for operation in group):
            inputs = ["" if name in omitted else name for name in operation.inputs]
            is_own_layer = step.op == "If" and bool(operation.name)
            name = operation.name if is_own_layer else step.operation.name
            own_steps = self.bind(replace(operation, name=name, inputs=inputs), inner)
            if is_own_layer:
                for own_step in own_steps:
                    own_step.inner = own_step.inner or (operation, head)
            steps += own_steps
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
        named = zip(
            operation.outputs, output_types(operation, self.opset, step.known_inputs(in_full=False)), strict=True
        )
        types = {name: kind for name, kind in named if name}
        sizes = [_checked_size(step, shape) for t in types.values() if (shape := static_shape(t.shape)) is not None]
        dtypes = {kind.dtype for kind in types.values() if kind.dtype} | {t.dtype for t in step.inputs if t}
        has_kernel = step.op in self.device_operators and all(type_name(dtype) in DEVICE_TYPES for dtype in dtypes)
        is_left = not record_of(step.op).evaluate or operation.outputs[0] in self.tied
        if origin < Origin.DATA and has_kernel and is_left:
            origin = Origin.KERNELS
        elif origin == Origin.KERNELS and not has_kernel:
            origin = Origin.SHAPES
        shapes = [*(kind.shape or () for kind in types.values()), *(tensor.shape for tensor in _values_read(step))]
        is_large = any(varies(dim) for shape in shapes for dim in shape) or any(
            size > self.host_limit for size in sizes + [tensor.size for tensor in _values_read(step)]
        )
        is_on_host = all(tensor.is_known for tensor in _values_read(step))
        is_for_device = has_kernel and len(sizes) == len(types)
        if is_for_device and is_on_host and not is_large:
            # On the device, one specialization serves any size. If a shape needs the value, it is still computed here.
            is_for_device = would_specialize(operation, self.opset, step.known_inputs(in_full=False))
        values: Mapping[str, Known] = {}
        is_seldom_needed = (step.op == DEQUANTIZE and sum(sizes) > SMALL_TENSOR) or operation.outputs[0] in self.views
        if origin == Origin.WEIGHTS and is_seldom_needed:
            step.outputs = [self._on_demand(step, scope, types[operation.outputs[0]])]
            return
        if origin == Origin.WEIGHTS or (origin == Origin.SHAPES and not is_for_device):
            self.evaluated_bytes += sum(sizes) * max((np.dtype(t.dtype).itemsize for t in types.values()), default=0)
            what = f"Layer {operation.name!r} ({operation.op}) and the constants computed before it"
            check_generated(self.evaluated_bytes, what, _MOST_EXPANSION * self.stored_bytes)
            values = self._derived(step, scope) if origin == Origin.WEIGHTS else self._evaluate(step, operation)
        for name, kind in types.items():
            kind = values[name].type if name in values else kind
            if kind.dtype is None or (shape := static_shape(kind.shape)) is None:
                raise operation.error("its output shape is not known before it runs.", UnsupportedError)
            scope.tensors[name] = BoundTensor(
                scope.unique_name(name), kind.dtype, shape, origin, step, None, values.get(name)
            )
        step.outputs = [scope.tensors[name] if name else None for name in operation.outputs]

    def _on_demand(self, step: Step, scope: _Scope, kind: TensorType) -> BoundTensor:
        """Binds weights that are computed only if asked for, since most kernels read what they come from."""
        (name,) = step.operation.outputs
        shape = _fixed(kind.shape)
        opset = self.opset
        unique = scope.unique_name(name)
        assert kind.dtype is not None

        def compute() -> Array:
            return np.asarray(evaluate_sizes(step.operation, opset, step.known_inputs())[name].value)

        weights = lazy_constant(unique, shape, kind.dtype, compute)
        scope.tensors[name] = BoundTensor(unique, kind.dtype, shape, Origin.WEIGHTS, step, weights)
        return scope.tensors[name]

    def _derived(self, step: Step, scope: _Scope) -> dict[str, Known]:
        names = {name: scope.unique_name(name) for name in step.operation.outputs if name}
        if not self.derived_weights.keys() >= set(names.values()):
            self.derived_weights.update((names[n], value) for n, value in self._evaluate(step, step.operation).items())
        return {name: self.derived_weights[unique] for name, unique in names.items()}

    def _evaluate(self, step: Step, reader: Operation) -> dict[str, Known]:
        for tensor in _values_read(step):
            self._demand(tensor, reader)
        return evaluate_sizes(step.operation, self.opset, step.known_inputs(in_full=bool(_values_read(step))))

    def _demand(self, wanted: BoundTensor, reader: Operation) -> None:
        """Evaluates a tensor, and what it needs, without recursing."""
        pending = [wanted]
        while pending:
            tensor = pending[-1]
            if tensor.is_known:
                pending.pop()
            elif tensor.producer is None:
                tensor.evaluated = self._input_value(tensor, reader)
            elif missing := [t for t in _values_read(tensor.producer) if not t.is_known]:
                pending.extend(missing)
            else:
                values = self._evaluate(tensor.producer, reader)
                for name, output in zip(tensor.producer.operation.outputs, tensor.producer.outputs, strict=True):
                    if output is not None:
                        output.evaluated = values[name]

    def _input_value(self, tensor: BoundTensor, reader: Operation) -> Known:
        value = self.input_value(tensor.name) if tensor.size <= SMALL_TENSOR else None
        if value is None and (len(tensor.shape) > 1 or tensor.size > SMALL_TENSOR):
            raise reader.error(f"its shape depends on the data in {tensor.name!r}.", UnsupportedError)
        if value is None:
            raise reader.error(f"its shape depends on the value of the input {tensor.name!r}.", ValueNeededError)
        return known_from(TensorType(tensor.dtype, value.shape), value.astype(object))


def _fixed(shape: Dimensions | None) -> Shape:
    """The static shape of a weight, or of a model's own state."""
    fixed = static_shape(shape)
    assert fixed is not None
    return fixed


def _values_read(step: Step) -> list[BoundTensor]:
    return [] if record_of(step.op).kind == Kind.SHAPE_READER else [tensor for tensor in step.inputs if tensor]


def _has_loop(body: Subgraph) -> bool:
    return any(record_of(operation.op).kind == Kind.LOOP for operation in nested(body.operations))


def _input_types(step: Step, size: Callable[[int], int | None]) -> dict[str, TensorType]:
    given = {name: tensor for name, tensor in zip(step.operation.inputs, step.inputs, strict=True) if tensor}
    return {name: TensorType(tensor.dtype, tuple(map(size, tensor.shape))) for name, tensor in given.items()}


def _left_open(size: int) -> int | None:
    return None if varies(size) else size


def _checked_size(step: Step, shape: Shape) -> int:
    if any(extent < 0 for extent in shape):
        raise step.operation.error(f"its output {shape_text(shape)} would have a negative size.", NetconvError)
    size = math.prod(shape)
    if size > MOST_ELEMENTS:
        raise step.operation.error(
            f"its output {shape_text(shape)} has more than {MOST_ELEMENTS:,} elements.", NetconvError
        )
    return size
