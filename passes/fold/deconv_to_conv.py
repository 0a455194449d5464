"""Rewrites a ConvTranspose of stride 1 as a Conv.

The taps are mirrored, input and output channels change places within each group, and padding p
becomes (taps - 1) * dilation - p.
"""

import numpy as np

from netconv.ir.graph import Model, constant_value
from netconv.ir.node import Node
from netconv.ir.patch import Patch
from netconv.passes.base import Match, Pass, Refusal, Stage


def _match(model: Model, node: Node) -> Match:
    if node.op != "ConvTranspose":
        return None
    if any(stride != 1 for stride in node.attrs.get("strides", ())):
        return Refusal([node], "its stride is above 1")
    if (weights := constant_value(node.inputs[1])) is None:
        return Refusal([node], "its weights are computed")
    if node.attrs.get("output_shape") or node.attrs.get("auto_pad", "NOTSET").startswith("SAME"):
        return Refusal([node], "its padding follows from the output's shape")
    reach = (np.array(weights.shape[2:]) - 1) * node.attrs.get("dilations", 1)
    pads = np.concatenate([reach, reach + node.attrs.get("output_padding", 0)]) - node.attrs.get("pads", 0)
    if (pads < 0).any():
        return Refusal([node], "it crops more than a Conv can")
    swapped = np.concatenate([group.swapaxes(0, 1) for group in np.split(weights, node.attrs.get("group", 1))])
    mirrored = np.flip(swapped, tuple(range(2, weights.ndim)))
    kept = {name: node.attrs[name] for name in ("dilations", "group", "kernel_shape") if name in node.attrs}
    patch = Patch([node])
    filters = patch.constant(f"{node.name}.weight", np.ascontiguousarray(mirrored), instead_of=node.inputs[1])
    conv = patch.add("Conv", [node.inputs[0], filters, *node.inputs[2:]], kept | {"pads": pads.tolist()})
    return patch.replace(node.outputs[0], conv)


DECONV_TO_CONV = Pass("deconv-to-conv", "Rewrites a stride-1 ConvTranspose as a Conv.", Stage.FOLD, _match)
