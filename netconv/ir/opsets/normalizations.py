"""Decomposes the normalizations that an old opset lacks.

ONNX's own definitions take the variance as E[x²] - E[x]², which cancels to nothing where the mean is large.
"""

import numpy as np
import onnx

from netconv.ir.opsets.editor import LayerEditor, NoSuchFormError
from netconv.ir.opsets.element_types import type_code
from netconv.ir.types import FLOAT32


def _standardized(layer: LayerEditor, x: str, axes: range) -> tuple[str, str, str]:
    """Standardizes x. It returns the result, and the mean and the standard deviation, which are at least float32."""
    if (dtype := layer.known().type.dtype) is None:
        raise NoSuchFormError("the type of its input is not known")
    wide = FLOAT32 if dtype.itemsize < FLOAT32.itemsize else dtype
    over = layer.constant("axes", axes)
    if wide != dtype:
        x = layer.add("Cast", x, to=type_code(wide))
    mean = layer.add("ReduceMean", x, over)
    centred = layer.add("Sub", x, mean)
    variance = layer.add("ReduceMean", layer.add("Mul", centred, centred), over)
    epsilon = layer.constant("epsilon", layer.attrs.get("epsilon", np.float32(1e-5)), wide)
    deviation = layer.add("Sqrt", layer.add("Add", variance, epsilon))
    result = layer.add("Div", centred, deviation)
    return result if wide == dtype else layer.add("Cast", result, to=type_code(dtype)), mean, deviation


def _become_affine(layer: LayerEditor, x: str, scale: str, bias: str) -> None:
    operation = layer.operation
    operation.op, operation.inputs = ("Add", [layer.add("Mul", x, scale), bias]) if bias else ("Mul", [x, scale])
    operation.attrs.clear()
    del operation.outputs[1:]


def decompose_layer_norm(layer: LayerEditor) -> None:
    if layer.is_native:
        return
    axis = layer.attrs.get("axis", -1)
    result, mean, deviation = _standardized(layer, layer.input(0), range(axis, 0 if axis < 0 else layer.rank()))
    for name, is_mean in zip(layer.operation.outputs[1:], (True, False), strict=False):
        if name:
            statistic = mean if is_mean else layer.add("Reciprocal", deviation)
            attrs = {"to": layer.attrs.get("stash_type", onnx.TensorProto.FLOAT)}
            layer.add_node("Cast", [statistic], attrs, [name], layer.fresh_name(f"{name}/Cast"))
    _become_affine(layer, result, layer.input(1), layer.input(2))


def decompose_group_norm(layer: LayerEditor) -> None:
    x, *vectors = layer.operation.inputs
    groups = layer.add("Reshape", x, layer.constant("groups", [0, layer.attrs["num_groups"], -1]))
    result = layer.add("Reshape", _standardized(layer, groups, range(2, 3))[0], layer.add("Shape", x))
    channels = layer.constant("channels", [-1] + [1] * (layer.rank() - 2))
    _become_affine(layer, result, *(layer.add("Reshape", vector, channels) for vector in vectors))
