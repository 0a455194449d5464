"""A bound model as DLPrimitives' operators, with only the fusions that those can express."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from netconv.analysis.bound import Binding, BoundTensor, Step
from netconv.base.errors import UnsupportedError, abridged
from netconv.formats.dlprim import schema
from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.types import FLOAT32, Array
from netconv.ir.windows import Window

_ACTIVATING = ("Convolution2D", "Elementwise", "InnerProduct", "TransposedConvolution2D")


class _InexpressibleError(Exception):
    pass


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _InexpressibleError(otherwise)


def _reversed(names: dict[str, str]) -> dict[str, str]:
    return {onnx_name: name for name, onnx_name in names.items()}


class Description:
    """A model's operators and weights for DLPrimitives. One error lists every layer that cannot be expressed."""

    def __init__(self, model: Model, binding: Binding) -> None:
        self.operators: list[dict[str, Any]] = []
        self.weights: dict[str, Array] = {}
        self._taken = {*binding.tensors, *(node.name for node in model.graph.nodes)}
        self._parameter_tensors: set[str] = set()
        refused = defaultdict(list)
        for group in model.layers():
            for position, node in enumerate(group):
                try:
                    self._node(node, binding.steps[node.name], joins=position > 0)
                except _InexpressibleError as problem:
                    refused[f"{node.op}{f', {problem}' if str(problem) else ''}"].append(repr(node.name))
        inputs, outputs = (
            [binding.tensors[t.name] for t in side] for side in (model.graph.inputs, model.graph.outputs)
        )
        for tensor in (*inputs, *outputs):
            if tensor.dtype != FLOAT32 or not tensor.shape or not tensor.size:
                refused["an input or output that is not a float32 array"].append(repr(tensor.name))
        if refused:
            lines = [f"  {problem}: {abridged(names)}" for problem, names in refused.items()]
            advice = "Cut the model before them with --outputs, or keep netconv's own format."
            raise UnsupportedError("\n".join(["DLPrimitives cannot express these layers:", *lines, advice]))
        self.inputs = [{"name": tensor.name, "shape": tensor.shape} for tensor in inputs]
        self.outputs = [self.operand(tensor) for tensor in outputs]

    def _node(self, node: Node, steps: list[Step], joins: bool) -> None:
        if all(tensor.is_constant for step in steps for tensor in step.outputs if tensor):
            return  # the shapes are fixed here, so their arithmetic is done
        _require(len(steps) == 1 and steps[0].op in _WRITERS, "")
        (step,) = steps
        _require(not any(tensor.outputs for tensor in node.outputs[1:] if tensor.name), "with a second output")
        tensors = [*step.data_inputs(), step.result]
        _require(
            all(tensor.dtype == FLOAT32 and tensor.size for tensor in tensors),
            "on tensors that are empty or not float32",
        )
        _require(all(tensor.shape or tensor.is_constant for tensor in tensors), "on a scalar")
        _require(
            all(len(tensor.shape) <= schema.MOST_AXES for tensor in tensors), f"on more than {schema.MOST_AXES} axes"
        )
        self._step = step
        _WRITERS[step.op](self, step)
        if joins and len(self.operators) > 1:
            self._join_activation(is_only_reader=len(node.inputs[0].outputs) == 1)

    def _join_activation(self, is_only_reader: bool) -> None:
        before, last = self.operators[-2:]
        is_free = before["type"] in _ACTIVATING and "activation" not in before["options"]
        if is_free and is_only_reader and last["type"] == "Activation" and last["inputs"] == before["outputs"]:
            before["options"] |= last["options"]
            before["outputs"] = self.operators.pop()["outputs"]

    def _fresh(self, name: str) -> str:
        """An unused name, without characters such as the slash, which HDF5 would read as a path."""
        name = re.sub(r"[^\w.:-]", "_", name)
        variations = (f"{name}_{number}" if number else name for number in itertools.count())
        self._taken.add(free := next(variation for variation in variations if variation not in self._taken))
        return free

    def add(self, kind: str, inputs: list[str], /, *parameters: Array, is_last: bool = True, **options: Any) -> str:
        """Adds an operator, and returns its output. A layer's last operator takes the layer's name and output."""
        layer = self._step.operation.name
        name = layer if is_last else self._fresh(f"{layer}.{kind}")
        output = self._step.result.name if is_last else name
        self._append(name, kind, inputs, output, parameters, options)
        return output

    def _append(
        self,
        name: str,
        kind: str,
        inputs: list[str],
        output: str,
        parameters: tuple[Array, ...],
        options: dict[str, Any],
    ) -> None:
        names = [self._fresh(f"{name}.{position}") for position in range(len(parameters))]
        self.weights |= {
            parameter: np.asarray(values, FLOAT32) for parameter, values in zip(names, parameters, strict=True)
        }
        entry = {"name": name, "type": kind, "inputs": inputs, "outputs": [output], "options": options}
        self.operators.append(entry | ({"params": names} if names else {}))

    def operand(self, tensor: BoundTensor | None) -> str:
        assert tensor is not None
        if tensor.is_constant and tensor.name not in self._parameter_tensors:
            self._parameter_tensors.add(tensor.name)
            values = np.atleast_1d(_weights(tensor))
            self._append(self._fresh(tensor.name), "Parameter", [], tensor.name, (values,), {"shape": values.shape})
        return tensor.name

    def unary(self, kind: str, *parameters: Array, **options: Any) -> None:
        self.add(kind, [self.operand(self._step.inputs[0])], *parameters, **options)


def _weights(tensor: BoundTensor | None) -> Array:
    if tensor is None or tensor.value is None or not tensor.is_constant:
        raise _InexpressibleError("with computed weights")
    return tensor.value


def _input_shape(step: Step) -> tuple[int, ...]:
    return step.data_inputs()[0].shape


def _window_options(window: Window) -> dict[str, Any]:
    _require(len(window.size) == 2, "in other than two dimensions")
    _require(window.pads_before == window.pads_after, "with uneven padding")
    return {"kernel": window.size, "stride": window.strides, "pad": window.pads_before}


def _convolution(net: Description, step: Step) -> None:
    w, *bias = (_weights(tensor) for tensor in step.inputs[1:] if tensor)
    (_, inputs, *image), (_, outputs, *result) = _input_shape(step), step.result.shape
    options = {"channels_in": inputs, "channels_out": outputs, "groups": step.attrs["group"], "bias": bool(bias)}
    if step.op == "Conv":
        kind, window = "Convolution2D", Window.from_attributes(step.attrs, w.shape[2:], image)
    else:
        kind, window = "TransposedConvolution2D", Window.of_transposed(step.attrs, w.shape[2:], (*image,), (*result,))
        axes = zip(result, image, window.strides, window.size, window.dilations, window.pads_before, strict=True)
        extras = options["output_pad"] = [out - (n - 1) * s - (k - 1) * d - 1 + 2 * p for out, n, s, k, d, p in axes]
        _require(all(0 <= extra < s for extra, s in zip(extras, window.strides, strict=True)), "with uneven padding")
        window = Window(window.size, window.strides, window.dilations, window.pads_before, window.pads_before)
    net.unary(kind, w, *bias, dilate=window.dilations, **options, **_window_options(window))


def _product(net: Description, step: Step) -> None:
    w = _weights(step.inputs[1])
    _require(len(_input_shape(step)) == w.ndim == 2 and not step.attrs.get("transA"), "of other than rows by a matrix")
    w = w if step.attrs.get("transB") else w.T
    bias = [_weights(tensor) * step.attrs["beta"] for tensor in step.inputs[2:] if tensor]
    _require(all(addend.ndim < 2 or len(addend) == 1 for addend in bias), "with a bias for each row")
    parameters = [w if step.attrs.get("alpha", 1) == 1 else w * step.attrs["alpha"]]
    parameters += [np.broadcast_to(addend.ravel(), len(w)) for addend in bias]
    net.unary("InnerProduct", *parameters, outputs=len(w), inputs=w.shape[1], bias=bool(bias))


def _batch_norm(net: Description, step: Step) -> None:
    scale, bias, mean, variance = map(_weights, step.inputs[1:])
    _require(len(step.result.shape) > 1, "on a vector")
    net.unary("BatchNorm", mean, variance, scale, bias, eps=step.attrs["epsilon"], use_global_stats=True)


def _pool(net: Description, step: Step) -> None:
    window = Window.from_attributes(step.attrs, step.attrs["kernel_shape"], _input_shape(step)[2:])
    _require(set(window.dilations) == {1}, "with dilation")
    options = {key: bool(step.attrs.get(key)) for key in ("ceil_mode", "count_include_pad")}
    net.unary("Pooling2D", mode=_reversed(schema.POOLS)[step.op], **options, **_window_options(window))


def _global_pool(net: Description, step: Step) -> None:
    _require(len(step.result.shape) == 4, "in other than two dimensions")
    net.unary("GlobalPooling", mode=_reversed(schema.POOLS)[step.op.removeprefix("Global")])


def _reduce(net: Description, step: Step) -> None:
    rank = len(_input_shape(step))
    _require(step.integers(1) or not step.attrs["noop_with_empty_axes"], "over no axis")
    axes = sorted({axis % rank for axis in step.integers(1) or range(rank)})
    net.unary(
        "Reduction", method=_reversed(schema.REDUCTIONS)[step.op], dims=axes, keep_dim=bool(step.attrs["keepdims"])
    )


def _elementwise(net: Description, step: Step) -> None:
    _require(len(step.inputs) == 2, "of other than two inputs")
    operation = _reversed(schema.OPERATIONS).get(step.op, "sum")
    options: dict[str, Any] = {"coef2": -1} if step.op == "Sub" else {}
    net.add("Elementwise", list(map(net.operand, step.inputs)), operation=operation, **options)


def _clip(net: Description, step: Step) -> None:
    largest = float(np.finfo(FLOAT32).max)
    low, high = (
        float(np.clip(_weights(bound).item(), -largest, largest)) if (bound := step.input(position)) else default
        for position, default in ((1, -largest), (2, largest))
    )
    _require(low <= high, "with crossed bounds")
    if (low, high) == (0, 6):
        net.unary("Activation", activation="relu6")
    else:
        net.unary("Hardtanh", min_val=low, max_val=high)


def _softmax(net: Description, step: Step) -> None:
    shape = step.result.shape
    _require(len(shape) > 1 and step.attrs["axis"] % len(shape) == 1, "along another axis than 1")
    x = net.operand(step.inputs[0])
    is_direct = len(shape) <= 3
    x = x if is_direct else net.add("Reshape", [x], is_last=False, dims=[0, 0, -1])
    x = net.add("Softmax", [x], is_last=is_direct, log=step.op == "LogSoftmax")
    if not is_direct:
        net.add("Reshape", [x], dims=[0, *shape[1:]])


def _slice(net: Description, step: Step) -> None:
    starts, shape = step.integers(1), _input_shape(step)
    _require(len(starts) == 1 and step.integers(4) in ([], [1]), "along several axes, or with a step")
    axis = (step.integers(3) or [0])[0] % len(shape)
    begin = slice(starts[0], None).indices(shape[axis])[0]
    net.unary("Slice", dim=axis, begin=begin, end=begin + step.result.shape[axis])


def _reshape(net: Description, step: Step) -> None:
    """Writes a Reshape. An unchanged batch size is written as 0, since DLPrimitives can change it later."""
    first, *rest = step.result.shape
    net.unary("Reshape", dims=[0 if _input_shape(step)[:1] == (first,) else first, *rest])


def _concat(net: Description, step: Step) -> None:
    net.add("Concat", list(map(net.operand, step.inputs)), dim=step.attrs["axis"] % len(step.result.shape))


_WRITERS: dict[str, Callable[[Description, Step], None]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(schema.POOLS.values(), _pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(schema.REDUCTIONS.values(), _reduce),
    **dict.fromkeys((*schema.OPERATIONS.values(), "Sub", "Sum"), _elementwise),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(
        schema.ACTIVATIONS.values(),
        lambda net, step: net.unary("Activation", activation=_reversed(schema.ACTIVATIONS)[step.op]),
    ),
    "Abs": lambda net, step: net.unary("Abs"),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Concat": _concat,
    "Slice": _slice,
}
