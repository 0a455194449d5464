"""DLPrimitives' operators as ONNX nodes. The shapes of the weights follow from those of the tensors."""

import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from pydantic import ValidationError

from netconv.base.errors import NetconvError, suggestion
from netconv.base.limits import MOST_ELEMENTS
from netconv.formats.dlprim import schema
from netconv.formats.training_metadata import FIXED_WEIGHTS, UNTRAINABLE
from netconv.ir.builder import NameBuilder, Numbers
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Known
from netconv.ir.rules import output_types
from netconv.ir.schemas import INFERENCE_OPSET
from netconv.ir.types import FLOAT32, INT32, UNKNOWN, Array, Shape, TensorType, static_shape

_LOSSES = ("MSELoss", "NLLLoss", "SoftmaxWithLoss")
_ALIASING = ("Flatten", "Reshape", "Squeeze")  # their output is their input's memory
_DOMAIN = "dlprimitives"


class Translation(NameBuilder):
    """Translates a network. An operator may overwrite the tensor that it reads, so each value gets a new name."""

    def __init__(self, network: schema.Network) -> None:
        super().__init__()
        self.parameters: dict[str, Shape] = {}
        self._fixed: list[str] = []  # the weights that training leaves alone
        weighted = (out.name for out in network.outputs if not isinstance(out, str) and out.loss_weight != 1)
        self._untrainable = [f"the loss_weight of {name!r}" for name in weighted]
        self._inputs = {
            given.name: TensorType(INT32 if "int" in given.dtype else FLOAT32, tuple(given.shape))
            for given in network.inputs
        }
        self._types = dict(self._inputs)
        self._current = {name: name for name in self._inputs}  # the latest value of each of the network's tensors
        self._weight_names: dict[str, str] = {}
        self._aliases: dict[str, set[str]] = {}
        self._overwritten_by: dict[str, str] = {}
        last_writers = {operator.outputs[0]: operator for operator in network.operators}
        self._taken = {*self._inputs, *last_writers}
        for operator in network.operators:
            self._operator = operator
            self._first_operation = len(self.operations)
            self._parameters_used = 0
            (name,) = operator.outputs
            value = self._translate()
            if last_writers[name] is operator and name not in self._inputs:  # the final value keeps the tensor's name
                self.operations[-1].outputs = [name]
                self._types[name] = self._types[value]
                value = name
            self._current[name] = value
            self._track_aliases(name)
        self._outputs = [self._find(output if isinstance(output, str) else output.name) for output in network.outputs]

    def as_onnx(self, weights: Mapping[str, Array]) -> onnx.ModelProto:
        inputs, outputs = (
            [onnx.helper.make_value_info(name, self._types[name].to_proto()) for name in dict.fromkeys(side)]
            for side in (self._inputs, self._outputs)
        )
        nodes = [operation.to_proto(INFERENCE_OPSET) for operation in self.operations]
        opsets = [onnx.helper.make_opsetid("", INFERENCE_OPSET), onnx.helper.make_opsetid(_DOMAIN, 1)]
        graph = onnx.helper.make_graph(nodes, _DOMAIN, inputs, outputs)
        proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
        notes = {FIXED_WEIGHTS: self._fixed, UNTRAINABLE: self._untrainable}
        onnx.helper.set_model_props(proto, {key: json.dumps(names) for key, names in notes.items() if names})
        for name, values in (self.constants | {self._weight_names[n]: v for n, v in weights.items()}).items():
            proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        return proto

    def _track_aliases(self, written: str) -> None:
        if self._operator.type in _ALIASING:
            (source,) = self._operator.inputs
            self._aliases[written] = self._aliases.setdefault(source, {source})
            self._aliases[written].add(written)
        else:
            self._overwritten_by |= dict.fromkeys(self._aliases.pop(written, ()), self._operator.name)
        self._overwritten_by.pop(written, None)

    def _find(self, name: str) -> str:
        if name in self._overwritten_by:
            raise NetconvError(
                f"the tensor {name!r} is read after {self._overwritten_by[name]!r} has overwritten it under another "
                "shape and name. Give that layer an output of its own."
            )
        if name not in self._current:
            raise NetconvError(f"nothing before defines the tensor {name!r}.{suggestion(name, self._current)}")
        return self._current[name]

    def fresh_name(self, wanted: str) -> str:
        variations = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(len(self._taken))))
        free = next(variation for variation in variations if variation not in self._taken)
        self._taken.add(free)
        return free

    def _translate(self) -> str:
        operator = self._operator
        try:
            inputs = list(map(self._find, operator.inputs))
            if operator.type in _LOSSES:  # refused later, with the flag that cuts the model before it
                if operator.options.get("reduce", "mean") != "mean":
                    self._untrainable.append(f"the reduce of {operator.name!r}")
                return self.add(f"{_DOMAIN}.{operator.type}", *inputs)
            if operator.type not in _OPERATORS:
                raise NetconvError(f"there is no such operator.{suggestion(operator.type, _OPERATORS)}")
            kind, count, translate = _OPERATORS[operator.type]
            if len(inputs) != (max(len(inputs), 1) if count is None else count):
                raise NetconvError(f"it takes {'some' if count is None else count} inputs, not {len(inputs)}.")
            options = kind.model_validate(operator.options)
            result = translate(self, options, *inputs)
            if len(operator.params) > self._parameters_used:
                raise NetconvError(f"it takes {self._parameters_used} params, not {len(operator.params)}.")
            if isinstance(options, schema.Activated) and options.activation != "identity":
                result = self._activate(result, options.activation)
            return result if len(self.operations) > self._first_operation else self.add("Identity", result)
        except ValidationError as error:
            first = error.errors()[0]
            raise self._error(f"options.{first['loc'][0]}: {first['msg']}.") from error
        except NetconvError as error:
            raise error if str(error).startswith("Layer") else self._error(error) from None

    def _error(self, problem: object) -> NetconvError:
        return NetconvError(f"Layer {self._operator.name!r} ({self._operator.type}): {problem}")

    def _activate(self, x: str, activation: str) -> str:
        if activation == "relu6":
            return self.add("Clip", x, self.constant(0.0), self.constant(6.0), suffix=activation)
        return self.add(schema.ACTIVATIONS[activation], x, suffix=activation)

    def add(self, op: str, *inputs: str | Numbers | None, suffix: str = "", **attrs: Any) -> str:
        """Adds a node, and returns its output. The operator's main node has its name, and the others have a suffix."""
        is_main = not suffix or (self._operator.type == "Activation")
        name = self._operator.name if is_main else f"{self._operator.name}/{suffix}"
        return self.add_node(op, map(self.operand, inputs), attrs, name=name)[0]

    def record(self, operation: Operation) -> None:
        """Appends an operation, and refuses one whose output would be empty or too large."""
        known = [Known(self._types[tensor], self.constants.get(tensor)) for tensor in operation.inputs]
        (kind,) = output_types(operation, INFERENCE_OPSET, known)
        kind = TensorType(FLOAT32, (1,)) if kind == UNKNOWN else kind
        shape = static_shape(kind.shape)
        if shape is None or not 0 < math.prod(shape) <= MOST_ELEMENTS or min(shape, default=1) < 1:
            raise NetconvError(f"its output would be {kind}, and must have 1 to {MOST_ELEMENTS:,} elements.")
        self._types[operation.outputs[0]] = kind
        super().record(operation)

    def add_constant(self, name: str, values: Array) -> str:
        name = super().add_constant(name, values)
        self._types[name] = TensorType.of(values)
        return name

    def shape(self, tensor: str, least_rank: int = 0) -> Shape:
        shape = static_shape(self._types[tensor].shape) or ()
        if len(shape) < least_rank:
            raise NetconvError(f"its input {list(shape)} needs at least {least_rank} axes.")
        return shape

    def constant(self, value: float | list[float] | list[int]) -> str:
        values = np.array(value)
        with np.errstate(over="ignore"):
            values = values.astype(FLOAT32 if values.size and values.dtype.kind == "f" else np.int64)
        return self.add_constant(f"{self._operator.name}/constant", values)

    def parameter(self, *shape: int, is_fixed: bool = False) -> str:
        """Takes the operator's next parameter, and returns the name of its weight."""
        position = self._parameters_used
        self._parameters_used += 1
        name = "".join(self._operator.params[position : position + 1])
        name = f"{self._operator.name}.{position}" if name in ("", "auto") else name
        if self.parameters.setdefault(name, shape) != shape or not 0 < math.prod(shape) <= MOST_ELEMENTS:
            raise NetconvError(f"its parameter {name!r} cannot be {list(shape)}.")
        if name not in self._weight_names:
            self._weight_names[name] = self.fresh_name(name)
            self._types[self._weight_names[name]] = TensorType(FLOAT32, shape)
        if is_fixed or self._operator.frozen:
            self._fixed.append(self._weight_names[name])
        return self._weight_names[name]

    def scaled(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.add("Mul", x, self.constant(factor), suffix="scale")


def _check_count(declared: int, actual: int, option: str) -> None:
    if declared not in (-1, actual):
        raise NetconvError(f"its {option} is {declared}, and its input has {actual}.")


def _convolution(net: Translation, options: schema.Convolution, x: str) -> str:
    inputs, outputs, groups = net.shape(x, 4)[1], options.channels_out, options.groups
    _check_count(options.channels_in, inputs, "channels_in")
    if inputs % groups or outputs % groups:
        raise NetconvError(f"{inputs} and {outputs} channels do not make {groups} groups.")
    attrs = {"group": groups, "strides": options.stride, "dilations": options.dilate, "pads": options.pad * 2}
    op, channels = "Conv", (outputs, inputs // groups)
    if isinstance(options, schema.TransposedConvolution):
        op, channels = "ConvTranspose", (inputs, outputs // groups)
        attrs["output_padding"] = options.output_pad
    weights = net.parameter(*channels, *options.kernel)
    return net.add(op, x, weights, *([net.parameter(outputs)] if options.bias else []), suffix="", **attrs)


def _inner_product(net: Translation, options: schema.InnerProduct, x: str) -> str:
    shape = net.shape(x, 2)
    _check_count(options.inputs, math.prod(shape[1:]), "inputs")
    x = net.add("Flatten", x, suffix="flatten") if len(shape) > 2 else x
    weights = net.parameter(options.outputs, math.prod(shape[1:]))
    return net.add("Gemm", x, weights, *([net.parameter(options.outputs)] if options.bias else []), transB=1)


def _batch_norm(net: Translation, options: schema.BatchNorm, x: str) -> str:
    channels = net.shape(x, 2)[1]
    _check_count(options.features, channels, "features")
    statistics = [net.parameter(channels, is_fixed=options.use_global_stats) for _ in range(2)]
    kept: dict[str, Any] = {"momentum": 1 - options.momentum} if options.momentum != schema.BatchNorm().momentum else {}
    if options.affine:
        affine = [net.parameter(channels) for _ in range(2)]
    else:
        affine = [
            net.add("Expand", net.constant(value), net.constant([channels]), suffix=str(value)) for value in (1.0, 0.0)
        ]
    return net.add("BatchNormalization", x, *affine, *statistics, epsilon=options.eps, **kept)


def _pooling(net: Translation, options: schema.Pooling, x: str) -> str:
    attrs: dict[str, Any] = {"kernel_shape": options.kernel, "strides": options.stride, "pads": options.pad * 2}
    if options.mode == "avg":
        attrs["count_include_pad"] = int(options.count_include_pad)
    return net.add(schema.POOLS[options.mode], x, ceil_mode=int(options.ceil_mode), **attrs)


def _elementwise(net: Translation, options: schema.Elementwise, first: str, second: str) -> str:
    return net.add(
        schema.OPERATIONS[options.operation], net.scaled(first, options.coef1), net.scaled(second, options.coef2)
    )


def _slice(net: Translation, options: schema.Slice, x: str) -> str:
    extent = net.shape(x, options.dim + 1)[options.dim]
    end = extent if options.end == -1 else options.end
    if not options.begin < end <= extent:
        raise NetconvError(f"{options.begin} to {end} is not a range within {extent} elements.")
    return net.add("Slice", x, *(net.constant([number]) for number in (options.begin, end, options.dim)))


def _squeeze(net: Translation, options: schema.Squeeze, x: str) -> str:
    shape = net.shape(x)
    takes_all = not options.dims if options.all is None else options.all
    axes = [axis for axis, extent in enumerate(shape) if extent == 1] if takes_all else options.dims
    return _at_least_a_vector(net, net.add("Squeeze", x, net.constant(axes))) if axes else x


def _reduction(net: Translation, options: schema.Reduction, x: str) -> str:
    axes = net.constant(options.dims or list(range(options.start_axis, len(net.shape(x, options.start_axis + 1)))))
    reduced = net.add(schema.REDUCTIONS[options.method], x, axes, keepdims=int(options.keep_dim))
    return _at_least_a_vector(net, net.scaled(reduced, options.output_scale))


def _at_least_a_vector(net: Translation, x: str) -> str:
    """Reshapes a scalar to [1], since DLPrimitives has no scalars."""
    return x if net.shape(x) else net.add("Reshape", x, net.constant([1]), suffix="vector")


def _threshold(net: Translation, options: schema.Threshold, x: str) -> str:
    return net.add("Cast", net.add("Greater", x, net.constant(float(options.threshold))), suffix="cast", to=1)


# The options, the number of inputs if it is fixed, and the translation.
_OPERATORS: dict[str, tuple[type[schema.Entry], int | None, Callable[..., str]]] = {
    "Abs": (schema.Entry, 1, lambda net, _, x: net.add("Abs", x)),
    "Activation": (schema.Activated, 1, lambda net, _, x: x),
    "BatchNorm": (schema.BatchNorm, 1, _batch_norm),
    "Concat": (schema.Concat, None, lambda net, options, *parts: net.add("Concat", *parts, axis=options.dim)),
    "Convolution2D": (schema.Convolution, 1, _convolution),
    "Elementwise": (schema.Elementwise, 2, _elementwise),
    "Flatten": (schema.Entry, 1, lambda net, _, x: net.add("Flatten", x)),
    "GlobalPooling": (
        schema.GlobalPooling,
        1,
        lambda net, options, x: net.add(f"Global{schema.POOLS[options.mode]}", x),
    ),
    "Hardtanh": (
        schema.Hardtanh,
        1,
        lambda net, options, x: net.add(
            "Clip", x, *(net.constant(float(b)) for b in (options.min_val, options.max_val))
        ),
    ),
    "InnerProduct": (schema.InnerProduct, 1, _inner_product),
    "Parameter": (
        schema.Parameter,
        0,
        lambda net, options: net.parameter(*options.shape, is_fixed=not options.is_trainable),
    ),
    "Pooling2D": (schema.Pooling, 1, _pooling),
    "Reduction": (schema.Reduction, 1, _reduction),
    "Reshape": (schema.Reshape, 1, lambda net, options, x: net.add("Reshape", x, net.constant(options.dims))),
    "Slice": (schema.Slice, 1, _slice),
    "Softmax": (
        schema.Softmax,
        1,
        lambda net, options, x: net.add("LogSoftmax" if options.log else "Softmax", x, axis=1),
    ),
    "Squeeze": (schema.Squeeze, 1, _squeeze),
    "Threshold": (schema.Threshold, 1, _threshold),
    "TransposedConvolution2D": (schema.TransposedConvolution, 1, _convolution),
}
