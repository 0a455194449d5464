"""A pass from another package: it replaces a division by a constant with a multiplication."""

import numpy as np
import onnx_graphsurgeon as gs

from netconv.passes import Pass, Refusal, Rewrite, Stage


def match(model, node):
    if node.op != "Div" or not isinstance(node.inputs[1], gs.Constant):
        return None
    divisor = node.inputs[1].values
    if divisor.dtype != np.float32 or np.abs(divisor).min() < 1e-30:
        return Refusal([node], "its divisor has no float32 reciprocal")

    def apply():
        node.op = "Mul"
        node.inputs[1] = model.new_constant(f"{node.name}.reciprocal", 1 / divisor)

    return Rewrite([node], apply, reason="multiplying is cheaper")


DIV_TO_MUL = Pass("div-to-mul", "Multiplies by a constant's reciprocal.", Stage.FOLD, match)
