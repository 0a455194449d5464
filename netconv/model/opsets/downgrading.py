"""Writes operators in an older opset than the model's, and tells passes what that opset cannot express."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from netconv.model.assembly import capture, released
from netconv.model.errors import UnsupportedError
from netconv.model.functions import function_body
from netconv.model.inference import infer_in_scope, subgraph_inputs
from netconv.model.names import Names
from netconv.model.operation import Operation, Subgraph
from netconv.model.ops.generators import constant_of
from netconv.model.ops.record import Known
from netconv.model.opsets.layer import BECAME_INPUTS, Layer, NoSuchFormError, Step, below, require
from netconv.model.opsets.normalizations import spell_out_group_norm, spell_out_layer_norm
from netconv.model.rules import Inputs
from netconv.model.schemas import default_attributes, schema_of
from netconv.model.types import FLOAT32, Array
from netconv.model.windows import Window

_ADDED_VALUES = {"half_pixel_symmetric": 19, "wrap": 19, "max": 18, "min": 18, "mean": 29}  # of string attributes
_UNSTABLY_DEFINED = ("GroupNormalization", "LayerNormalization")


@dataclass
class Downgrader:
    """New constants go into `constants`."""

    opset: int
    target: int
    constants: dict[str, Array]
    names: Names
    source_opset: int
    source_layers: Collection[tuple[str, str]]  # name and operator

    def downgrade(self, operations: Iterable[Operation], scope: MutableMapping[str, Known]) -> list[Operation]:
        written = []
        for operation in operations:
            scope.update((name, Known.of(self.constants[name])) for name in operation.inputs if name in self.constants)
            if operation.outputs[0] not in scope:
                infer_in_scope(operation, self.opset, scope)
            try:
                written += self._downgrade(self._with_bodies(operation, scope), scope)
            except NoSuchFormError as problem:
                advice = "Choose a newer --opset."
                raise operation.error(
                    f"opset {self.target} cannot express it: {problem}. {advice}", UnsupportedError
                ) from None
        return written

    def _with_bodies(self, operation: Operation, scope: MutableMapping[str, Known]) -> Operation:
        operation = released(operation)
        for body in operation.subgraphs.values():
            parameters = subgraph_inputs(operation, body, [None] * len(operation.inputs))
            body.operations = self.downgrade(body.operations, ChainMap(parameters, scope))
        return operation

    def _downgrade(self, operation: Operation, scope: MutableMapping[str, Known]) -> list[Operation]:
        layer = Layer(released(operation), self.target, scope, self.constants, self.names, self.source_opset)
        own_names = operation.name, operation.name.removesuffix(f"/{operation.op}")  # lifting may have made two of one
        is_source_s = any((name, operation.op) in self.source_layers for name in own_names)
        layer.is_native = is_source_s and self.target == self.source_opset
        try:
            _rewrite(layer, self.opset)
        except NoSuchFormError:
            types = {name: scope[name].type for name in operation.inputs if name in scope}
            is_typed = all(name in types and types[name].dtype is not None for name in filter(None, operation.inputs))
            has_definition = is_typed and operation.op not in _UNSTABLY_DEFINED
            if not has_definition or not (body := function_body(operation, self.opset, types)):
                raise
            return self.downgrade(self._inlined(operation, body), scope)
        capture(layer.operation)
        return [*self.downgrade(layer.before, scope), layer.operation, *self.downgrade(layer.after, scope)]

    def _inlined(self, operation: Operation, body: Subgraph) -> list[Operation]:
        """ONNX's own definition of an operator that the opset lacks."""
        require(not any(inner.subgraphs for inner in body.operations), "it came later")
        names = {
            "": "",
            **dict.fromkeys(body.parameters, ""),
            **dict(zip(body.parameters, operation.inputs, strict=False)),
        }
        names |= {own: name for own, name in zip(body.outputs, operation.outputs, strict=False) if name}
        operations = []
        for inner in body.operations:
            names |= {own: self.names.fresh(f"{operation.name}/{own}") for own in inner.outputs if own not in names}
            inputs, outputs = ([names[own] for own in side] for side in (inner.inputs, inner.outputs))
            if inner.op == "Constant":
                self.constants[outputs[0]] = constant_of(inner.attrs)
            else:
                name = self.names.fresh(f"{operation.name}/{inner.op}")
                operations.append(replace(inner, name=name, inputs=inputs, outputs=outputs))
        return operations


def obstacle_in_opset(operation: Operation, inputs: Inputs, opset: int, target: int, source_opset: int) -> str | None:
    """Why the target opset cannot express the operation as one node, if it cannot."""
    scope = {name: known for name, known in zip(operation.inputs, inputs, strict=True) if known}
    layer = Layer(released(operation), target, scope, {}, Names(()), source_opset)
    try:
        _rewrite(layer, opset)
        require(not layer.before and not layer.after, "it would take several nodes")
    except NoSuchFormError as problem:
        return f"opset {target} cannot express its {operation.op}: {problem}"
    return None


def _rewrite(layer: Layer, opset: int) -> None:
    new = schema_of(layer.operation.op, opset)
    if new is None or (new.since_version <= layer.opset and layer.operation.op not in _STEPS):
        return
    defaults = default_attributes(layer.operation.op, opset)
    for step in _STEPS.get(layer.operation.op, ()):
        step(layer)
    _inputs_to_attributes(layer)
    if (old := schema_of(layer.operation.op, layer.opset)) is None:
        return require(layer.is_native, "it came later")  # ONNX Runtime has some operators from before their time
    _fit_attributes(layer, old, defaults)
    inputs, outputs = layer.operation.inputs, layer.operation.outputs
    for names, most, side in ((inputs, old.max_input, "inputs"), (outputs, old.max_output, "outputs")):
        require(not any(names[most:]), f"it had fewer {side}")
        del names[most:]
    if not layer.is_native:
        _check_types(layer, old)


def _value(layer: Layer, position: int) -> Array:
    value = layer.known(position).value
    if value is None:
        raise NoSuchFormError(f"its input {position} had to be a constant")
    return value


def _inputs_to_attributes(layer: Layer) -> None:
    since, moved = BECAME_INPUTS.get(layer.operation.op, (0, {}))
    for name, (position, dtype) in moved.items() if layer.opset < since else ():
        if layer.input(position):
            value = _value(layer, position).ravel()
            if name in ("axis", "k") or dtype in (None, FLOAT32):
                with np.errstate(over="ignore"):
                    fits = value.dtype != np.float64 or np.array_equal(value.astype(FLOAT32), value, equal_nan=True)
                require(fits, f"its {name} was a float32")
                layer.attrs[name] = value.item() if dtype and dtype.kind == "i" else float(value.item())
            elif value.size or name != "axes":
                layer.attrs[name] = value.tolist()
            layer.set_input(position, "")


def _fit_attributes(layer: Layer, old: onnx.defs.OpSchema, defaults: Mapping[str, Any]) -> None:
    attrs = layer.attrs
    if attrs.get("axes"):
        attrs.pop("noop_with_empty_axes", None)
    for name, value in list(attrs.items()):
        if name not in old.attributes:
            is_neutral = value == defaults.get(name) or (name == "dilations" and set(value) <= {1})
            require(is_neutral, f"it had no attribute {name}")
            del attrs[name]
        elif isinstance(value, str):
            require(layer.opset >= _ADDED_VALUES.get(value, 0), f"its {name} could not be {value}")
        elif name in ("axis", "axes") and layer.opset < 11 and (shape := layer.known().type.shape) is not None:
            rank = len(shape) + len(value) * (old.name == "Unsqueeze") if name == "axes" else len(shape)
            attrs[name] = np.where(np.less(value, 0), np.add(value, rank + (old.name == "OneHot")), value).tolist()


def _check_types(layer: Layer, old: onnx.defs.OpSchema) -> None:
    for position in range(len(layer.operation.inputs)):
        if layer.input(position) and (dtype := layer.known(position).type.dtype) is not None:
            name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
            require(f"tensor({name})" in old.inputs[min(position, len(old.inputs) - 1)].types, f"it took no {dtype}")


def _cast_like(layer: Layer) -> None:
    if (dtype := layer.known(1).type.dtype) is None:
        raise NoSuchFormError("the type of its second input is not known")
    layer.operation.op, layer.attrs["to"] = "Cast", onnx.helper.np_dtype_to_tensor_dtype(dtype)
    del layer.operation.inputs[1:]


def _dropout(layer: Layer) -> None:
    require(not layer.input(2) or not _value(layer, 2).any(), "it had no training mode")
    layer.attrs.pop("seed", None)
    del layer.operation.inputs[2:]
    require(layer.is_native or not any(layer.operation.outputs[1:]), "its mask had no defined value")
    if layer.opset < 10 and any(layer.operation.outputs[1:]):  # the mask had the input's type
        layer.follow("Cast", position=1, to=onnx.TensorProto.BOOL)


def _gemm(layer: Layer) -> None:
    require(len(layer.known().type.shape or [None] * 2) == 2, "it took only matrices")
    if layer.opset < 11 and not layer.input(2):
        layer.set_input(2, layer.constant("bias", [0], None))


def _mod(layer: Layer) -> None:
    is_float = (dtype := layer.known().type.dtype) is not None and dtype.kind not in "iu"
    require(layer.attrs.get("fmod") or not is_float, "it took floats only with fmod")


def _ordered_bounds(layer: Layer) -> None:
    if layer.input(1) and layer.input(2):
        require(_value(layer, 1) <= _value(layer, 2), "its lower bound could not exceed the upper")


def _grid_sample(layer: Layer) -> None:
    require(len(layer.known().type.shape or [None] * 4) == 4, "it took only images")
    if layer.attrs.get("mode") in ("cubic", "linear"):
        layer.attrs["mode"] = f"bi{layer.attrs['mode']}"


def _pad_every_axis(layer: Layer) -> None:
    if layer.input(3):
        pads = np.zeros((2, layer.rank()), np.int64)
        pads[:, _value(layer, 3)] = _value(layer, 1).reshape(2, -1)
        layer.operation.inputs[1:] = [layer.constant("pads", pads.ravel()), layer.input(2)]


def _per_tensor(layer: Layer) -> None:
    require(set(layer.known(1).type.shape or ()) <= {1}, "it had one scale for the whole tensor")
    layer.attrs.pop("axis", None)


def _reshape(layer: Layer) -> None:
    if layer.attrs.pop("allowzero", 0):
        target = layer.known(1)
        require((target.value is not None) and target.value.all(), "a 0 in its target copied a size")


def _resize(layer: Layer) -> None:
    attrs, is_nearest = layer.attrs, layer.attrs.get("mode", "nearest") == "nearest"
    if layer.opset >= 11:
        for position in (position for position in (1, 2) if not layer.input(position)):
            layer.set_input(position, layer.constant("empty", [], FLOAT32))
        return
    is_old_kind = attrs.pop("coordinate_transformation_mode", None) == "asymmetric" and attrs.get("mode") != "cubic"
    rounding = attrs.pop("nearest_mode", None)
    require(is_old_kind, "it knew only asymmetric coordinates, and no cubic mode")
    require(not layer.input(3), "it took scales, not sizes")
    was_upsample = layer.source_opset < 10
    if not layer.is_native and not was_upsample and (is_nearest or layer.opset < 10):
        scales = _value(layer, 2)
        require(layer.opset == 10 or (scales >= 1).all(), "it could not shrink")
        roundings = {"ceil" if scale < 1 else "floor" for scale in scales if scale != 1 and is_nearest}
        require(roundings <= {rounding}, "it rounded down where it enlarged, and up where it shrank")
    del layer.operation.inputs[3:], layer.operation.inputs[1]
    layer.operation.op = "Resize" if layer.opset == 10 else "Upsample"
    if layer.opset < 9:
        attrs["scales"] = _value(layer, 1).tolist()
        del layer.operation.inputs[1]


def _roi_align(layer: Layer) -> None:
    require(layer.attrs.pop("coordinate_transformation_mode", None) == "output_half_pixel", "it had no half_pixel")


def _shape(layer: Layer) -> None:
    start, end = layer.attrs.pop("start", 0), layer.attrs.pop("end", None)
    if (start, end) != (0, None):
        layer.follow(
            "Slice", [layer.constant("start", [start]), layer.constant("end", [2**62 if end is None else end])]
        )


def _slice(layer: Layer) -> None:
    require(not layer.input(4) or (_value(layer, 4) == 1).all(), "it had no steps")
    del layer.operation.inputs[4:]


def _softmax(layer: Layer) -> None:
    """It took all axes from its `axis` on."""
    axis = layer.attrs.setdefault("axis", -1)
    if axis != -1 and any(dim != 1 for dim in (layer.known().type.shape or (None,) * 2 * layer.rank())[axis:][1:]):
        order = list(range(layer.rank()))
        order[axis], order[-1], layer.attrs["axis"] = order[-1], order[axis], order[-1]
        layer.set_input(0, layer.precede("Transpose", [layer.input(0)], perm=order))
        layer.follow("Transpose", perm=order)


def _split(layer: Layer) -> None:
    """The last part could not be smaller unless the sizes said so."""
    count, shape = layer.attrs.pop("num_outputs", None), layer.known().type.shape
    if not count or layer.source_opset < 18:
        return
    axis = layer.attrs.get("axis", 0)
    if not shape or not isinstance(extent := shape[axis], int):
        extents = layer.precede("Gather", [layer.precede("Shape", [layer.input(0)]), layer.constant("axis", [axis])])
        others = layer.constant("others", [count - 1])
        parts = layer.precede("Div", [layer.precede("Add", [extents, others]), layer.constant("count", [count])])
        last = layer.precede("Sub", [extents, layer.precede("Mul", [parts, others])])
        layer.set_input(1, layer.precede("Concat", [parts] * (count - 1) + [last], axis=0))
    elif extent % count:
        part = -(-extent // count)
        layer.set_input(1, layer.constant("split", [part] * (count - 1) + [extent - part * (count - 1)]))


def _pool(layer: Layer) -> None:
    if not layer.attrs.get("ceil_mode") or layer.source_opset < 22:
        return
    size = layer.attrs["kernel_shape"]
    window = Window.from_attributes(layer.attrs | {"auto_pad": "NOTSET"}, size, size)
    for axis, extent in enumerate((layer.known().type.shape or [None] * len(size))[-len(size) :]):
        span, stride, after = window.span(axis, 1), window.strides[axis], window.pads_after[axis]
        padding = window.pads_before[axis] + after
        overhang = (span - padding - extent) % stride if isinstance(extent, int) else stride - 1
        require(after + overhang < span, "its ceil_mode counted a window that starts in the padding")


def _same_shapes(layer: Layer) -> None:
    first, *others = (layer.known(position).type.shape for position in range(len(layer.operation.inputs)))
    are_same = all(shape is not None and None not in shape and shape == first for shape in others)
    require(are_same or layer.source_opset < 8, "it did not broadcast")


_STEPS: Mapping[str, Sequence[Step]] = {
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), (below(13, _per_tensor),)),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (below(13, _softmax),)),
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), (below(8, _same_shapes),)),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), (below(22, _pool),)),
    "CastLike": [below(15, _cast_like)],
    "Clip": [below(11, _ordered_bounds)],
    "DFT": [below(20, lambda layer: layer.attrs.update(axis=-2))],
    "Dropout": [below(12, _dropout)],
    "Gemm": [below(29, _gemm)],
    "GridSample": [below(20, _grid_sample)],
    "GroupNormalization": [below(21, spell_out_group_norm)],
    "LayerNormalization": [below(17, spell_out_layer_norm)],
    "Mod": [below(28, _mod)],
    "Pad": [below(18, _pad_every_axis)],
    "Reshape": [below(14, _reshape)],
    "Resize": [below(13, _resize)],
    "RoiAlign": [below(16, _roi_align)],
    "Scan": [below(9, lambda layer: require(False, "its inputs had a batch axis"))],
    "ScatterElements": [below(11, lambda layer: setattr(layer.operation, "op", "Scatter"))],
    "Shape": [below(15, _shape)],
    "Slice": [below(10, _slice)],
    "Split": [below(18, _split)],
}
