"""Replaces Clip(0, 6), and no other Clip, by Relu. The result differs wherever a value exceeds 6."""

from netconv.ir.graph import Model, constant_value, optional_input, values_of
from netconv.ir.node import Node
from netconv.ir.patch import Patch
from netconv.passes.base import Match, Pass, Refusal, Stage


def _match(model: Model, node: Node) -> Match:
    if node.op != "Clip":
        return None
    bounds = [constant_value(optional_input(node, position)) for position in (1, 2)]
    if [None if bound is None else bound.ravel().tolist() for bound in bounds] != [[0], [6]]:
        return Refusal([node], "its bounds are not the constants 0 and 6")
    if values_of(node.inputs[1]).dtype.kind == "u":
        return Refusal([node], "Relu takes no unsigned integers")
    patch = Patch([node], "values above 6 are no longer clipped")
    return patch.replace(node.outputs[0], patch.add("Relu", node.inputs[:1]))


def substituted_layers(model: Model) -> list[str]:
    return model.layers_rewritten_by(RELU6_TO_RELU.name)


RELU6_TO_RELU = Pass(
    "relu6-to-relu",
    "Replaces Clip(0, 6) by Relu. It changes results.",
    Stage.FOLD,
    _match,
    default=False,
    is_requested=lambda options: options.relu6_to_relu,
    is_lossy=True,
)
