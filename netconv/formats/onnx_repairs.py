"""Gives one meaning, that of the engines, to forms that ONNX's own tools read in another way."""

import numpy as np
import onnx_graphsurgeon as gs

from netconv.model.graph import Model, constant_value, optional_input
from netconv.model.types import static_shape
from netconv.model.windows import split_padding


def repair(model: Model) -> bool:
    """Returns whether anything changed."""
    return sum(fix(model, node) for node in model.graph.nodes for fix in _FIXES.get(node.op, ())) > 0


def _drop_overruled_pads(model: Model, node: gs.Node) -> bool:
    return node.attrs.get("auto_pad", "NOTSET") != "NOTSET" and node.attrs.pop("pads", None) is not None


def _spell_out_same_padding(model: Model, node: gs.Node) -> bool:
    """The output is the input times the stride. Shape inference would add output_padding to that."""
    mode, size = node.attrs.get("auto_pad", "NOTSET"), static_shape((node.inputs[1].shape or (None,) * 3)[2:])
    if not mode.startswith("SAME") or not size or "output_shape" in node.attrs:
        return False
    neutral = {"dilations": 1, "output_padding": 0, "strides": 1}
    axes = zip(size, *(node.attrs.get(name) or [value] * len(size) for name, value in neutral.items()), strict=False)
    before, after = split_padding([max(0, (k - 1) * gap + 1 + extra - step) for k, gap, extra, step in axes], mode)
    node.attrs["pads"] = [*before, *after]
    del node.attrs["auto_pad"]
    return True


def _drop_empty_axes(model: Model, node: gs.Node) -> bool:
    axes = constant_value(optional_input(node, 1))
    if axes is None or axes.size:
        return False
    node.inputs = node.inputs[:1]
    return True


def _retype_lifted_attributes(model: Model, node: gs.Node) -> bool:
    """Lifting makes float32 inputs of what were attributes, also in a float16 model."""
    changed = False
    for position in (1, 2) if node.op == "Clip" else (2,):
        value, dtype = constant_value(optional_input(node, position)), node.inputs[0].dtype
        if value is not None and dtype is not None and value.dtype != dtype:
            with np.errstate(over="ignore"):
                model.set_constant_input(node, position, node.inputs[position].name, value.astype(dtype))
            changed = True
    return changed


_FIXES = {
    **dict.fromkeys(
        ("AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool", "QLinearConv"), (_drop_overruled_pads,)
    ),
    **dict.fromkeys(("Clip", "Pad"), (_retype_lifted_attributes,)),
    "ConvTranspose": (_drop_overruled_pads, _spell_out_same_padding),
    "Squeeze": (_drop_empty_axes,),
}
