"""Upgrades operators from the opset that they were written for to the model's. Opset differences end here.

Most versions of an operator only add types or options whose defaults change nothing, and need no edit.
"""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from netconv.ir.assembly import capture, released
from netconv.ir.inference import infer_in_scope, subgraph_inputs
from netconv.ir.names import Names
from netconv.ir.operation import Operation, at_own_opset
from netconv.ir.ops.record import Known
from netconv.ir.opsets.editor import (
    BECAME_INPUTS,
    HAMMING_BEFORE_29,
    Edit,
    LayerEditor,
    NoSuchFormError,
    below,
    require,
)
from netconv.ir.schemas import schema_of
from netconv.ir.types import FLOAT32, Array, static_shape
from netconv.ir.windows import split_padding

_LAST_TO_NEED_TYPES = 12
# The changes of meaning after opset 21: from which opset on, and the attributes that keep the earlier one.
_NEW_DEFAULTS: Mapping[str, tuple[int, Mapping[str, Any]]] = {"HammingWindow": (29, HAMMING_BEFORE_29)}


@dataclass
class Upgrader:
    """Upgrades operations to `opset`. `opsets` has each layer's own opset, and new constants go into `constants`."""

    opset: int
    opsets: Mapping[str, int]
    constants: dict[str, Array]
    names: Names

    def upgrade(self, operations: Iterable[Operation], scope: MutableMapping[str, Known]) -> list[Operation]:
        results = []
        infers = min(self.opsets.values(), default=self.opset) <= _LAST_TO_NEED_TYPES
        for operation in operations:
            for new in self._upgrade(operation, scope):
                if infers:
                    scope.update((n, Known.of(self.constants[n])) for n in new.inputs if n in self.constants)
                    infer_in_scope(new, self.opset, scope)
                results.append(new)
        return results

    def _upgrade(self, operation: Operation, scope: MutableMapping[str, Known]) -> list[Operation]:
        """Returns the nodes for one operation. One that cannot be upgraded keeps its own opset, and is opaque."""
        operation = released(operation)
        for body in operation.subgraphs.values():
            parameters = subgraph_inputs(operation, body, [None] * len(operation.inputs))
            body.operations = self.upgrade(body.operations, ChainMap(parameters, scope))
        own = self.opsets[operation.name]
        layer = LayerEditor(released(operation), own, self.opset, scope, self.constants, self.names, own)
        try:
            for edit in (*_EDITS.get(operation.op, ()), _attributes_to_inputs):
                edit(layer)
            require("." in operation.op or schema_of(layer.operation.op, self.opset), "ONNX does not define it")
        except NoSuchFormError:
            capture(operation)
            return [replace(operation, op=at_own_opset(operation.op, layer.opset))]
        layer.operation.attrs = _with_old_defaults(layer.operation, own, self.opset)
        capture(layer.operation)
        return [*layer.before, layer.operation, *layer.after]


def upgraded(operation: Operation, opset: int, target: int) -> Operation:
    """Returns an operation of a model as it is written in a file of a later opset than the model's."""
    attrs = _with_old_defaults(operation, opset, target)
    for key, body in operation.subgraphs.items():
        attrs[key] = replace(body, operations=[upgraded(inner, opset, target) for inner in body.operations])
    return replace(operation, attrs=attrs)


def _with_old_defaults(operation: Operation, opset: int, target: int) -> dict[str, Any]:
    since, old = _NEW_DEFAULTS.get(operation.op, (0, {}))
    return {**(old if opset < since <= target else {}), **operation.attrs}


def _attributes_to_inputs(layer: LayerEditor) -> None:
    op, attrs = layer.operation.op, layer.attrs
    if layer.opset < 7 and "." not in op:
        for obsolete in ("broadcast", "consumed_inputs", "is_test", "output_sequence"):
            attrs.pop(obsolete, None)
    since, moved = BECAME_INPUTS.get(op, (0, {}))
    for name, (position, dtype) in moved.items() if layer.opset < since else ():
        if name in attrs:
            value = attrs.pop(name)
            layer.set_input(position, layer.constant(name, [value] if op == "TopK" else value, dtype))
    if op == "Split" and layer.opset < 18 and not layer.input(1):
        attrs["num_outputs"] = len(layer.operation.outputs)


def _keeping_defaults(layer: LayerEditor) -> None:
    layer.attrs.update(layer.operation.attributes(layer.opset))


def _align_operand(layer: LayerEditor) -> None:
    """Adds axes to the second input, since broadcasting started at an `axis`, and for PRelu at the channels."""
    is_slope = layer.operation.op == "PRelu" and len(layer.known(1).type.shape or ()) == 1
    axis = 1 if is_slope else layer.attrs.pop("axis", None)
    if axis is not None and (missing := layer.rank() - axis % max(layer.rank(), 1) - layer.rank(1)) > 0:
        axes = layer.constant("axes", range(-missing, 0))
        layer.set_input(1, layer.add("Unsqueeze", layer.operation.inputs[1], axes))


def _without_statistics(layer: LayerEditor) -> None:
    require(not layer.operation.outputs[1:], "its training outputs were others")


def _batch_norm(layer: LayerEditor) -> None:
    """Flattens an input without `spatial`, where each element of an item has statistics of its own."""
    if not layer.attrs.pop("spatial", 1) and layer.rank(1) > 1:
        x, *statistics = layer.operation.inputs
        flat = layer.constant("flat", [-1])
        statistics = [layer.add("Reshape", name, flat) for name in statistics]
        layer.operation.inputs = [layer.add("Flatten", x), *statistics]
        layer.follow("Reshape", [layer.add("Shape", x)])


def _cast(layer: LayerEditor) -> None:
    if isinstance(layer.attrs.get("to"), str) and layer.attrs["to"] in onnx.TensorProto.DataType.keys():  # noqa: SIM118
        layer.attrs["to"] = onnx.TensorProto.DataType.Value(layer.attrs["to"])


def _dropout_mask(layer: LayerEditor) -> None:
    if any(layer.operation.outputs[1:]):
        layer.follow("CastLike", layer.operation.inputs[:1], position=1)


def _grid_sample(layer: LayerEditor) -> None:
    if "mode" in layer.attrs:
        layer.attrs["mode"] = layer.attrs["mode"].removeprefix("bi")


def _group_norm(layer: LayerEditor) -> None:
    """Makes an InstanceNormalization of it, since the old GroupNormalization had one scale for each group."""
    x = layer.operation.inputs[0]
    target = layer.constant("groups", [0, layer.attrs.pop("num_groups", 1), -1])
    layer.operation.op = "InstanceNormalization"
    layer.set_input(0, layer.add("Reshape", x, target))
    layer.follow("Reshape", [layer.add("Shape", x)])


def _softmax(layer: LayerEditor) -> None:
    """Flattens the input, since the old Softmax worked on all axes from its `axis` on."""
    x = layer.operation.inputs[0]
    axis = layer.attrs.get("axis", 1)
    shape = layer.known().type.shape
    layer.attrs["axis"] = axis
    if axis != -1 and (shape is None or any(dim != 1 for dim in shape[axis:][1:])):
        layer.attrs["axis"] = -1
        layer.set_input(0, layer.add("Flatten", x, axis=axis))
        layer.follow("Reshape", [layer.add("Shape", x)])


def _resize(layer: LayerEditor) -> None:
    attrs, inputs = layer.attrs, layer.operation.inputs
    may_shrink = layer.operation.op == "Resize"
    if "height_scale" in attrs:
        attrs["scales"] = [1, 1, attrs.pop("height_scale"), attrs.pop("width_scale", 1)]
    scales = [layer.constant("scales", attrs.pop("scales"), FLOAT32)] if "scales" in attrs else inputs[1:]
    layer.operation.op, layer.operation.inputs = "Resize", [*inputs[:1], "", *scales]
    attrs |= {"mode": attrs.get("mode", "nearest").removeprefix("bi"), "coordinate_transformation_mode": "asymmetric"}
    if attrs["mode"] == "nearest":
        attrs["nearest_mode"] = "floor"
        if may_shrink:
            _round_up_where_it_shrinks(layer)


def _round_up_where_it_shrinks(layer: LayerEditor) -> None:
    """Keeps the old rounding.

    One mode now holds for all axes, so a Resize that may both shrink and enlarge becomes two.
    """
    values = layer.known(2).value
    if values is not None and (values >= 1).all():
        return
    if values is not None and (values <= 1).all():
        layer.attrs["nearest_mode"] = "ceil"
        return
    shrinking, enlarging = (layer.add(op, layer.input(2), layer.constant("one", 1, FLOAT32)) for op in ("Min", "Max"))
    smaller = layer.add("Resize", layer.input(0), "", shrinking, **layer.attrs | {"nearest_mode": "ceil"})
    layer.operation.inputs = [smaller, "", enlarging]


def _renaming(old: str, new: str) -> Edit:
    return lambda layer: old in layer.attrs and layer.attrs.update({new: layer.attrs.pop(old)})


def _whole_p(layer: LayerEditor) -> None:
    require(float(p := layer.attrs.get("p", 2)).is_integer(), "its p is no whole number")
    layer.attrs["p"] = int(p)


# The next two edits give the engines' meaning to forms that ONNX's own tools read in another way.


def _drop_overruled_pads(layer: LayerEditor) -> None:
    if layer.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        layer.attrs.pop("pads", None)


def _make_same_padding_explicit(layer: LayerEditor) -> None:
    attrs = layer.attrs
    size = static_shape((layer.known(1).type.shape or (None,) * 3)[2:])
    if attrs.get("auto_pad", "NOTSET").startswith("SAME") and size and "output_shape" not in attrs:
        neutral = {"dilations": 1, "output_padding": 0, "strides": 1}
        axes = zip(size, *(attrs.get(name) or [value] * len(size) for name, value in neutral.items()), strict=False)
        totals = [max(0, (taps - 1) * gap + 1 + extra - stride) for taps, gap, extra, stride in axes]
        attrs["pads"] = list(itertools.chain(*split_padding(totals, attrs.pop("auto_pad"))))


_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "PRelu", "Pow", "Sub", "Xor")


def _unbind(layer: LayerEditor) -> None:
    """Leaves out a split size of 1. Only then does the onnx package drop that axis, as ONNX Runtime and PyTorch do."""
    split = layer.known(1).value if layer.input(1) else None
    if split is not None and not split.ndim and split == 1 and not layer.attrs.get("keepdims", 1):
        del layer.operation.inputs[1:]


_EDITS: Mapping[str, Sequence[Edit]] = {
    **dict.fromkeys(_BROADCASTING, (below(7, _align_operand),)),
    **dict.fromkeys(("AveragePool", "Conv", "ConvInteger", "MaxPool", "QLinearConv"), (_drop_overruled_pads,)),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (below(13, _softmax),)),
    "BatchNormalization": [below(14, _without_statistics), below(9, _batch_norm)],
    "Cast": [below(6, _cast)],
    "Concat": [below(4, lambda layer: layer.attrs.setdefault("axis", 1))],
    "ConvTranspose": [_drop_overruled_pads, _make_same_padding_explicit],
    "DFT": [below(20, _keeping_defaults)],
    "Dropout": [below(10, _dropout_mask)],
    "GlobalLpPool": [below(2, _whole_p)],
    "GridSample": [below(20, _grid_sample)],
    "GroupNormalization": [below(21, _group_norm)],
    "LpPool": [below(2, _whole_p), _drop_overruled_pads],
    "MeanVarianceNormalization": [_keeping_defaults],  # ONNX's checker fails on it without its axes
    "Pad": [below(2, _renaming("paddings", "pads"))],
    "Resize": [below(11, _resize)],
    "RoiAlign": [below(16, lambda layer: layer.attrs.update(coordinate_transformation_mode="output_half_pixel"))],
    "Scan": [below(9, lambda layer: require(False, "its inputs have a batch axis there"))],
    "Scatter": [lambda layer: setattr(layer.operation, "op", "ScatterElements")],
    "Selu": [below(6, _keeping_defaults)],
    "SplitToSequence": [_unbind],
    "Tile": [below(6, lambda layer: require(False, "it repeats a single axis there"))],
    "Upsample": [_resize],
}
