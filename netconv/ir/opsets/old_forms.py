"""The edits that give each operator the form that it had in an old opset.

A refusal says, in the past tense, what the old form could not do.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from netconv.ir.opsets import control, element_types
from netconv.ir.opsets.editor import HAMMING_BEFORE_29, Edit, LayerEditor, NoSuchFormError, below, require
from netconv.ir.opsets.element_types import type_code
from netconv.ir.opsets.normalizations import decompose_group_norm, decompose_layer_norm
from netconv.ir.types import FLOAT32, INT64
from netconv.ir.windows import Window


def _cast_like(layer: LayerEditor) -> None:
    if (dtype := layer.known(1).type.dtype) is None:
        raise NoSuchFormError("the type of its second input is not known")
    layer.operation.op, layer.attrs["to"] = "Cast", type_code(dtype)
    del layer.operation.inputs[1:]


def _dropout(layer: LayerEditor) -> None:
    require(not layer.input(2) or not layer.value(2).any(), "it had no training mode")
    layer.attrs.pop("seed", None)
    del layer.operation.inputs[2:]
    require(layer.is_native or not any(layer.operation.outputs[1:]), "its mask had no defined value")
    if layer.opset < 10 and any(layer.operation.outputs[1:]):  # the mask had the input's type
        layer.follow("Cast", position=1, to=onnx.TensorProto.BOOL)


def _gemm(layer: LayerEditor) -> None:
    require(len(layer.known().type.shape or [None] * 2) == 2, "it took only matrices")
    if layer.attrs.get("beta") == 0 and layer.source_opset >= 29:  # not even a NaN in it counts there
        del layer.operation.inputs[2:]
    if layer.opset < 11 and not layer.input(2):
        layer.set_input(2, layer.constant("bias", [0], None))


def _attention(layer: LayerEditor) -> None:
    """Refuses a short mask, which the old Attention did not pad to the number of keys."""
    mask, keys = layer.known(3).type.shape, layer.known(1).type.shape
    past = layer.known(4).type.shape if layer.input(4) else (0, 0)
    if layer.input(3) and mask and keys and past and layer.source_opset >= 24:
        masked, new, old = mask[-1], keys[-2], past[-2]
        if isinstance(masked, int) and isinstance(new, int) and isinstance(old, int):
            require(masked == new + old, "its mask had to cover every key")


def _gather(layer: LayerEditor) -> None:
    """Makes constant indices positive, since the old Gather took no negative ones."""
    indices, shape = layer.known(1).value, layer.known().type.shape
    extent = shape[layer.attrs.get("axis", 0)] if shape else None
    if indices is not None and (indices < 0).any() and isinstance(extent, int):
        layer.set_input(1, layer.constant("indices", np.where(indices < 0, indices + extent, indices)))


def _hamming_window(layer: LayerEditor) -> None:
    if layer.model_opset >= 29:
        given = layer.operation.attributes(layer.model_opset)
        for name, fixed in HAMMING_BEFORE_29.items():
            require(given[name] == fixed, "its coefficients were 25/46 and 21/46")
            del layer.attrs[name]


def _mean_variance(layer: LayerEditor) -> None:
    require(layer.source_opset < 29, "it took the variance from the mean of the squares, which is less exact")


def _mod(layer: LayerEditor) -> None:
    is_float = (dtype := layer.known().type.dtype) is not None and dtype.kind not in "iu"
    require(layer.attrs.get("fmod") or not is_float, "it took floats only with fmod")


def _ordered_bounds(layer: LayerEditor) -> None:
    if layer.input(1) and layer.input(2):
        require(layer.value(1) <= layer.value(2), "its lower bound could not exceed the upper")


def _grid_sample(layer: LayerEditor) -> None:
    require(len(layer.known().type.shape or [None] * 4) == 4, "it took only images")
    if layer.attrs.get("mode") in ("cubic", "linear"):
        layer.attrs["mode"] = f"bi{layer.attrs['mode']}"


def _pad_every_axis(layer: LayerEditor) -> None:
    if layer.input(3):
        pads = np.zeros((2, layer.rank()), np.int64)
        pads[:, layer.value(3)] = layer.value(1).reshape(2, -1)
        layer.operation.inputs[1:] = [layer.constant("pads", pads.ravel()), layer.input(2)]


def _per_tensor(layer: LayerEditor) -> None:
    require(set(layer.known(1).type.shape or ()) <= {1}, "it had one scale for the whole tensor")
    layer.attrs.pop("axis", None)


def _reshape(layer: LayerEditor) -> None:
    if layer.attrs.pop("allowzero", 0):
        target = layer.known(1)
        require((target.value is not None) and target.value.all(), "a 0 in its target copied a size")


def _resize(layer: LayerEditor) -> None:
    attrs = layer.attrs
    is_nearest = attrs.get("mode", "nearest") == "nearest"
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
        scales = layer.value(2)
        require(layer.opset == 10 or (scales >= 1).all(), "it could not shrink")
        roundings = {"ceil" if scale < 1 else "floor" for scale in scales if scale != 1 and is_nearest}
        require(roundings <= {rounding}, "it rounded down where it enlarged, and up where it shrank")
    del layer.operation.inputs[3:], layer.operation.inputs[1]
    layer.operation.op = "Resize" if layer.opset == 10 else "Upsample"
    if layer.opset < 9:
        attrs["scales"] = layer.value(1).tolist()
        del layer.operation.inputs[1]


def _roi_align(layer: LayerEditor) -> None:
    require(layer.attrs.pop("coordinate_transformation_mode", None) == "output_half_pixel", "it had no half_pixel")


def _shape(layer: LayerEditor) -> None:
    start, end = layer.attrs.pop("start", 0), layer.attrs.pop("end", None)
    if (start, end) != (0, None):
        layer.follow(
            "Slice", [layer.constant("start", [start]), layer.constant("end", [2**62 if end is None else end])]
        )


def _slice(layer: LayerEditor) -> None:
    require(not layer.input(4) or (layer.value(4) == 1).all(), "it had no steps")
    del layer.operation.inputs[4:]


def _positive_slice_axes(layer: LayerEditor) -> None:
    axes = layer.known(3)
    shape = layer.known().type.shape
    if not layer.input(3) or (axes.value is not None and (axes.value >= 0).all()):
        return
    if axes.value is not None and shape is not None:
        layer.set_input(3, layer.constant("axes", axes.value % len(shape), axes.type.dtype))
    elif layer.opset == 10 and layer.source_opset > 10:
        rank = layer.add("Size", layer.add("Shape", layer.input(0)))
        if (dtype := axes.type.dtype or INT64) != INT64:
            rank = layer.add("Cast", rank, to=type_code(dtype))
        layer.set_input(3, layer.add("Mod", layer.input(3), rank))


def _softmax(layer: LayerEditor) -> None:
    """Moves the axis to the end, since the old Softmax worked on all axes from its `axis` on."""
    axis = layer.attrs.setdefault("axis", -1)
    if axis != -1 and any(dim != 1 for dim in (layer.known().type.shape or (None,) * 2 * layer.rank())[axis:][1:]):
        order = list(range(layer.rank()))
        layer.attrs["axis"] = order[-1]
        order[axis], order[-1] = order[-1], order[axis]
        layer.set_input(0, layer.add("Transpose", layer.input(0), perm=order))
        layer.follow("Transpose", perm=order)


def _split(layer: LayerEditor) -> None:
    """Gives the sizes of the parts, since the old Split could not make the last part smaller by itself."""
    count = layer.attrs.pop("num_outputs", None)
    shape = layer.known().type.shape
    if not count or layer.source_opset < 18:
        return
    axis = layer.attrs.get("axis", 0)
    if not shape or not isinstance(extent := shape[axis], int):
        extents = layer.add("Gather", layer.add("Shape", layer.input(0)), layer.constant("axis", [axis]))
        others = layer.constant("others", [count - 1])
        parts = layer.add("Div", layer.add("Add", extents, others), layer.constant("count", [count]))
        last = layer.add("Sub", extents, layer.add("Mul", parts, others))
        layer.set_input(1, layer.add("Concat", *([parts] * (count - 1) + [last]), axis=0))
    elif extent % count:
        part = -(-extent // count)
        layer.set_input(1, layer.constant("split", [part] * (count - 1) + [extent - part * (count - 1)]))


def _pool(layer: LayerEditor) -> None:
    if not layer.attrs.get("ceil_mode") or layer.source_opset < 22:
        return
    size = layer.attrs["kernel_shape"]
    window = Window.from_attributes(layer.attrs | {"auto_pad": "NOTSET"}, size, size)
    for axis, extent in enumerate((layer.known().type.shape or [None] * len(size))[-len(size) :]):
        span = window.span(axis, 1)
        stride = window.strides[axis]
        after = window.pads_after[axis]
        padding = window.pads_before[axis] + after
        overhang = (span - padding - extent) % stride if isinstance(extent, int) else stride - 1
        require(after + overhang < span, "its ceil_mode counted a window that starts in the padding")


def _same_shapes(layer: LayerEditor) -> None:
    first, *others = (layer.known(position).type.shape for position in range(len(layer.operation.inputs)))
    are_same = all(shape is not None and None not in shape and shape == first for shape in others)
    require(are_same or layer.source_opset < 8, "it did not broadcast")


OLD_FORMS: Mapping[str, Sequence[Edit]] = {
    **dict.fromkeys(("GatherND", "ScatterND"), (below(29, element_types.indices_as_int64),)),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), (below(13, _softmax),)),
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), (below(8, _same_shapes),)),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), (below(22, _pool),)),
    "Attention": [below(24, _attention)],
    "BatchNormalization": [below(15, element_types.batch_norm_in_one_type)],
    "CastLike": [below(15, _cast_like)],
    "Clip": [below(11, _ordered_bounds)],
    "DFT": [below(20, lambda layer: layer.attrs.update(axis=-2))],
    "DequantizeLinear": [below(13, _per_tensor), below(23, element_types.dequantize_to_the_scale_type)],
    "Dropout": [below(12, _dropout)],
    "Gather": [below(11, _gather)],
    "Gemm": [below(29, _gemm)],
    "GridSample": [below(20, _grid_sample)],
    "GroupNormalization": [below(21, decompose_group_norm)],
    "HammingWindow": [below(29, _hamming_window)],
    "LayerNormalization": [below(17, decompose_layer_norm)],
    "Loop": [below(11, control.loop_with_a_carried_value)],
    "MeanVarianceNormalization": [below(29, _mean_variance)],
    "Mod": [below(28, _mod)],
    "Pad": [below(18, _pad_every_axis)],
    "Pow": [below(12, element_types.pow_in_one_type)],
    "QuantizeLinear": [below(13, _per_tensor), below(23, element_types.quantize_in_one_type)],
    "Reshape": [below(14, _reshape)],
    "Resize": [below(13, _resize)],
    "RoiAlign": [below(16, _roi_align)],
    "Scan": [
        below(9, lambda layer: require(False, "its inputs had a batch axis")),
        below(11, control.scan_with_positive_axes),
    ],
    "ScatterElements": [below(11, lambda layer: setattr(layer.operation, "op", "Scatter"))],
    "Shape": [below(15, _shape)],
    "Slice": [below(11, _positive_slice_axes), below(10, _slice)],
    "Split": [below(18, _split)],
}
