"""Lifts operators from the opset that they were written for to the model's. Opset differences end here.

Most versions of an operator only add types or options whose defaults change nothing, and need no step.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx

from netconv.model.assembly import capture, release
from netconv.model.errors import UnsupportedError
from netconv.model.inference import NOTHING_KNOWN, infer_in_scope, subgraph_inputs
from netconv.model.operation import Operation, nested
from netconv.model.ops.record import Known
from netconv.model.ops.table import REDUCTIONS
from netconv.model.types import FLOAT32, INT64, Array, DType, static_shape
from netconv.model.windows import split_padding

# From these opsets on, these attributes are inputs, at these positions. None stands for the first input's type.
BECAME_INPUTS: Mapping[str, tuple[int, Mapping[str, tuple[int, DType | None]]]] = {
    "Clip": (11, {"min": (1, None), "max": (2, None)}),
    "DFT": (20, {"axis": (2, INT64)}),
    "Dropout": (12, {"ratio": (1, FLOAT32)}),
    "Pad": (11, {"pads": (1, INT64), "value": (2, None)}),
    "Reshape": (5, {"shape": (1, INT64)}),
    "Slice": (10, {"starts": (1, INT64), "ends": (2, INT64), "axes": (3, INT64)}),
    "Split": (13, {"split": (1, INT64)}),
    "TopK": (10, {"k": (1, INT64)}),
    **{op: (13 if op == "ReduceSum" else 18, {"axes": (1, INT64)}) for op in sorted(REDUCTIONS)},
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (13, {"axes": (1, INT64)})),
}
_LAST_TO_NEED_TYPES = 12


class Lifter:
    def __init__(self, opset: int, opsets: Mapping[str, int], constants: dict[str, Array], taken: set[str]) -> None:
        """`opsets` has each layer's own. New constants go into `constants`, under names that are not `taken`."""
        self.opset, self.constants, self._opsets, self._taken = opset, constants, opsets, taken
        self._infers = min(opsets.values(), default=opset) <= _LAST_TO_NEED_TYPES

    def lift(self, operations: Iterable[Operation], scope: MutableMapping[str, Known]) -> list[Operation]:
        lifted = []
        for operation in operations:
            self._lift_subgraphs(operation, scope)
            layer = _Layer(self, operation, self._opsets[operation.name], scope)
            for step in _STEPS.get(operation.op, ()):
                step(layer)
            layer.finish()
            for new in (*layer.before, operation, *layer.after):
                if self._infers:
                    scope.update(
                        (name, Known.of(self.constants[name])) for name in new.inputs if name in self.constants
                    )
                    infer_in_scope(new, self.opset, scope)
                lifted.append(new)
        return lifted

    def _lift_subgraphs(self, operation: Operation, scope: MutableMapping[str, Known]) -> None:
        if not operation.subgraphs:
            return
        release(operation)
        for body in operation.subgraphs.values():
            parameters = subgraph_inputs(operation, body, [None] * len(operation.inputs))
            body.operations = self.lift(body.operations, ChainMap(parameters, scope))
        capture(operation)

    def fresh(self, name: str) -> str:
        variations = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        self._taken.add(free := next(variation for variation in variations if variation not in self._taken))
        return free


class _Layer:
    """One operation on its way up, with the operations that it needs around it."""

    def __init__(self, lifter: Lifter, operation: Operation, opset: int, scope: Mapping[str, Known]) -> None:
        self.operation, self.attrs, self.opset = operation, operation.attrs, opset
        self.before: list[Operation] = []
        self.after: list[Operation] = []
        self._lifter, self._scope = lifter, scope

    def known(self, position: int = 0) -> Known:
        name = "".join(self.operation.inputs[position : position + 1])
        constants = self._lifter.constants
        return Known.of(constants[name]) if name in constants else self._scope.get(name, NOTHING_KNOWN)

    def rank(self, position: int = 0) -> int:
        if (shape := self.known(position).type.shape) is None:
            raise self.unliftable("the rank of its input is not known")
        return len(shape)

    def unliftable(self, reason: str) -> Exception:
        problem = f"it cannot be lifted from opset {self.opset}, as {reason}. Export the model at a newer opset."
        return self.operation.error(problem, UnsupportedError)

    def constant(self, part: str, value: Any, dtype: DType | None = INT64) -> str:
        """Without a type, it takes the first input's."""
        name, wanted = self._lifter.fresh(f"{self.operation.name}.{part}"), dtype or self.known().type.dtype
        with np.errstate(over="ignore"):
            self._lifter.constants[name] = np.asarray(value, FLOAT32 if dtype is None else dtype).astype(
                wanted or FLOAT32
            )
        return name if wanted else self.insert(self.before, "CastLike", [name, self.operation.inputs[0]])

    def insert(self, side: list[Operation], op: str, inputs: Sequence[str], **attrs: Any) -> str:
        name = self._lifter.fresh(f"{self.operation.name}/{op}")
        side.append(Operation(name, op, list(inputs), [name], attrs))
        return name

    def follow(self, op: str, others: Sequence[str] = (), position: int = 0, **attrs: Any) -> None:
        """Passes an output through one more operation, which takes over its name."""
        outputs = self.operation.outputs
        inner = self._lifter.fresh(f"{outputs[position]}/inner")
        self.insert(self.after, op, [inner, *others], **attrs)
        self.after[-1].outputs, outputs[position] = [outputs[position]], inner

    def set_input(self, position: int, name: str) -> None:
        self.operation.inputs += [""] * (position + 1 - len(self.operation.inputs))
        self.operation.inputs[position] = name

    def finish(self) -> None:
        op = self.operation.op
        if self.opset < 7:
            for obsolete in ("broadcast", "consumed_inputs", "is_test", "output_sequence"):
                self.attrs.pop(obsolete, None)
        since, moved = BECAME_INPUTS.get(op, (0, {}))
        for name, (position, dtype) in moved.items() if self.opset < since else ():
            if name in self.attrs:
                value = self.attrs.pop(name)
                self.set_input(position, self.constant(name, [value] if op == "TopK" else value, dtype))
        if op == "Split" and self.opset < 18 and not any(self.operation.inputs[1:]):
            self.attrs["num_outputs"] = len(self.operation.outputs)


def _before(opset: int, step: Callable[[_Layer], object]) -> Callable[[_Layer], object]:
    return lambda layer: layer.opset < opset and step(layer)


def _keeping_defaults(layer: _Layer) -> None:
    layer.attrs.update(layer.operation.attributes(layer.opset))


def _align_operand(layer: _Layer) -> None:
    """Broadcasting started at an `axis`, and for PRelu at the channels."""
    is_slope = layer.operation.op == "PRelu" and len(layer.known(1).type.shape or ()) == 1
    axis = 1 if is_slope else layer.attrs.pop("axis", None)
    if axis is not None and (missing := layer.rank() - axis % max(layer.rank(), 1) - layer.rank(1)) > 0:
        axes = layer.constant("axes", range(-missing, 0))
        layer.set_input(1, layer.insert(layer.before, "Unsqueeze", [layer.operation.inputs[1], axes]))


def _batch_norm(layer: _Layer) -> None:
    """Without `spatial`, each element of an item has statistics of its own."""
    if not layer.attrs.pop("spatial", 1) and layer.rank(1) > 1:
        x, *statistics = layer.operation.inputs
        flat = layer.constant("flat", [-1])
        statistics = [layer.insert(layer.before, "Reshape", [name, flat]) for name in statistics]
        layer.operation.inputs = [layer.insert(layer.before, "Flatten", [x]), *statistics]
        layer.follow("Reshape", [layer.insert(layer.before, "Shape", [x])])


def _cast(layer: _Layer) -> None:
    if isinstance(layer.attrs.get("to"), str) and layer.attrs["to"] in onnx.TensorProto.DataType.keys():  # noqa: SIM118
        layer.attrs["to"] = onnx.TensorProto.DataType.Value(layer.attrs["to"])


def _dropout_mask(layer: _Layer) -> None:
    if any(layer.operation.outputs[1:]):
        layer.follow("CastLike", layer.operation.inputs[:1], position=1)


def _grid_sample(layer: _Layer) -> None:
    if "mode" in layer.attrs:
        layer.attrs["mode"] = layer.attrs["mode"].removeprefix("bi")


def _group_norm(layer: _Layer) -> None:
    """It had one scale for each group, as InstanceNormalization has for each channel."""
    x, target = layer.operation.inputs[0], layer.constant("groups", [0, layer.attrs.pop("num_groups", 1), -1])
    layer.operation.op = "InstanceNormalization"
    layer.set_input(0, layer.insert(layer.before, "Reshape", [x, target]))
    layer.follow("Reshape", [layer.insert(layer.before, "Shape", [x])])


def _softmax(layer: _Layer) -> None:
    """It took all axes from its `axis` on."""
    x, axis, shape = layer.operation.inputs[0], layer.attrs.get("axis", 1), layer.known().type.shape
    layer.attrs["axis"] = axis
    if axis != -1 and (shape is None or any(dim != 1 for dim in shape[axis:][1:])):
        layer.attrs["axis"] = -1
        layer.set_input(0, layer.insert(layer.before, "Flatten", [x], axis=axis))
        layer.follow("Reshape", [layer.insert(layer.before, "Shape", [x])])


def _resize(layer: _Layer) -> None:
    attrs, inputs = layer.attrs, layer.operation.inputs
    if "height_scale" in attrs:
        attrs["scales"] = [1, 1, attrs.pop("height_scale"), attrs.pop("width_scale", 1)]
    scales = [layer.constant("scales", attrs.pop("scales"), FLOAT32)] if "scales" in attrs else inputs[1:]
    layer.operation.op, layer.operation.inputs = "Resize", [*inputs[:1], "", *scales]
    attrs |= {"mode": attrs.get("mode", "nearest").removeprefix("bi"), "coordinate_transformation_mode": "asymmetric"}
    if attrs["mode"] == "nearest":
        attrs["nearest_mode"] = "floor"


def _renaming(old: str, new: str) -> Callable[[_Layer], object]:
    return lambda layer: old in layer.attrs and layer.attrs.update({new: layer.attrs.pop(old)})


def _whole_p(layer: _Layer) -> None:
    if not float(p := layer.attrs.get("p", 2)).is_integer():
        raise layer.unliftable("its p is no whole number")
    layer.attrs["p"] = int(p)


def _refusing(reason: str) -> Callable[[_Layer], None]:
    def refuse(layer: _Layer) -> None:
        raise layer.unliftable(reason)

    return refuse


# These two give one meaning, that of the engines, to forms that ONNX's own tools read in another way.


def _drop_overruled_pads(layer: _Layer) -> None:
    if layer.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        layer.attrs.pop("pads", None)


def _spell_out_same_padding(layer: _Layer) -> None:
    attrs, size = layer.attrs, static_shape((layer.known(1).type.shape or (None,) * 3)[2:])
    if attrs.get("auto_pad", "NOTSET").startswith("SAME") and size and "output_shape" not in attrs:
        neutral = {"dilations": 1, "output_padding": 0, "strides": 1}
        axes = zip(size, *(attrs.get(name) or [value] * len(size) for name, value in neutral.items()), strict=False)
        totals = [max(0, (taps - 1) * gap + 1 + extra - stride) for taps, gap, extra, stride in axes]
        attrs["pads"] = list(itertools.chain(*split_padding(totals, attrs.pop("auto_pad"))))


_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "PRelu", "Pow", "Sub", "Xor")
_STEPS: Mapping[str, Sequence[Callable[[_Layer], object]]] = {
    **dict.fromkeys(_BROADCASTING, (_before(7, _align_operand),)),
    **dict.fromkeys(("AveragePool", "Conv", "ConvInteger", "MaxPool", "QLinearConv"), (_drop_overruled_pads,)),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (_before(13, _softmax),)),
    "BatchNormalization": [_before(9, _batch_norm)],
    "Cast": [_before(6, _cast)],
    "Concat": [_before(4, lambda layer: layer.attrs.setdefault("axis", 1))],
    "ConvTranspose": [_drop_overruled_pads, _spell_out_same_padding],
    "DFT": [_before(20, _keeping_defaults)],
    "Dropout": [_before(10, _dropout_mask)],
    "GlobalLpPool": [_before(2, _whole_p)],
    "GridSample": [_before(20, _grid_sample)],
    "GroupNormalization": [_before(21, _group_norm)],
    "LpPool": [_before(2, _whole_p), _drop_overruled_pads],
    "MeanVarianceNormalization": [_keeping_defaults],  # ONNX's checker fails on it without its axes
    "Pad": [_before(2, _renaming("paddings", "pads"))],
    "Resize": [_before(11, _resize)],
    "RoiAlign": [_before(16, lambda layer: layer.attrs.update(coordinate_transformation_mode="output_half_pixel"))],
    "Scan": [_before(9, _refusing("its inputs have a batch axis there"))],
    "Scatter": [lambda layer: setattr(layer.operation, "op", "ScatterElements")],
    "Selu": [_before(6, _keeping_defaults)],
    "Tile": [_before(6, _refusing("it repeats a single axis there"))],
    "Upsample": [_resize],
}


def taken_names(operations: Iterable[Operation], others: Iterable[str]) -> set[str]:
    """Those of layers and tensors alike."""
    names = set(others)
    for operation in nested(operations):
        names.update([operation.name, *operation.outputs])
        names.update(name for body in operation.subgraphs.values() for name in body.parameters)
    return names
