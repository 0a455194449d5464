"""Spells out the normalizations that an old opset lacks.

ONNX's own definitions take the variance as E[x²] - E[x]², which cancels to nothing where the mean is large.
"""

import numpy as np
import onnx

from netconv.ir.operation import Operation
from netconv.ir.opsets.element_types import type_code
from netconv.ir.opsets.layer import Layer, NoSuchFormError
from netconv.ir.types import FLOAT32


def _standardized(layer: Layer, x: str, axes: range) -> tuple[str, str, str]:
    """The result, and the mean and the standard deviation, which are at least float32."""
    if (dtype := layer.known().type.dtype) is None:
        raise NoSuchFormError("the type of its input is not known")
    wide, over = FLOAT32 if dtype.itemsize < FLOAT32.itemsize else dtype, layer.constant("axes", axes)
    if wide != dtype:
        x = layer.precede("Cast", [x], to=type_code(wide))
    mean = layer.precede("ReduceMean", [x, over])
    centred = layer.precede("Sub", [x, mean])
    variance = layer.precede("ReduceMean", [layer.precede("Mul", [centred, centred]), over])
    epsilon = layer.constant("epsilon", layer.attrs.get("epsilon", np.float32(1e-5)), wide)
    deviation = layer.precede("Sqrt", [layer.precede("Add", [variance, epsilon])])
    result = layer.precede("Div", [centred, deviation])
    return result if wide == dtype else layer.precede("Cast", [result], to=type_code(dtype)), mean, deviation


def _become_affine(layer: Layer, x: str, scale: str, bias: str) -> None:
    operation = layer.operation
    operation.op, operation.inputs = ("Add", [layer.precede("Mul", [x, scale]), bias]) if bias else ("Mul", [x, scale])
    operation.attrs.clear()
    del operation.outputs[1:]


def spell_out_layer_norm(layer: Layer) -> None:
    if layer.is_native:
        return
    axis = layer.attrs.get("axis", -1)
    result, mean, deviation = _standardized(layer, layer.input(0), range(axis, 0 if axis < 0 else layer.rank()))
    for name, is_mean in zip(layer.operation.outputs[1:], (True, False), strict=False):
        if name:
            statistic = mean if is_mean else layer.precede("Reciprocal", [deviation])
            attrs = {"to": layer.attrs.get("stash_type", onnx.TensorProto.FLOAT)}
            layer.before.append(Operation(layer.names.fresh(f"{name}/Cast"), "Cast", [statistic], [name], attrs))
    _become_affine(layer, result, layer.input(1), layer.input(2))


def spell_out_group_norm(layer: Layer) -> None:
    x, *vectors = layer.operation.inputs
    groups = layer.precede("Reshape", [x, layer.constant("groups", [0, layer.attrs["num_groups"], -1])])
    result = layer.precede("Reshape", [_standardized(layer, groups, range(2, 3))[0], layer.precede("Shape", [x])])
    channels = layer.constant("channels", [-1] + [1] * (layer.rank() - 2))
    _become_affine(layer, result, *(layer.precede("Reshape", [vector, channels]) for vector in vectors))
