"""Replaces Clip(0, 6), and no other Clip, by Relu. The result differs wherever a value exceeds 6."""

import onnx_graphsurgeon as gs

from netconv.model.graph import Model, constant_value, optional_input
from netconv.passes.base import Match, Pass, Refusal, Rewrite, Stage


def _match(model: Model, node: gs.Node) -> Match:
    if node.op != "Clip":
        return None
    bounds = [constant_value(optional_input(node, position)) for position in (1, 2)]
    if [None if bound is None else bound.ravel().tolist() for bound in bounds] != [[0], [6]]:
        return Refusal([node], "its bounds are not the constants 0 and 6")
    if node.inputs[1].dtype.kind == "u":
        return Refusal([node], "Relu takes no unsigned integers")
    return Rewrite([node], lambda: substitute(node), reason="values above 6 are no longer clipped")


def substitute(clip: gs.Node) -> None:
    clip.op, clip.inputs = "Relu", [clip.inputs[0]]


def substituted_layers(model: Model) -> list[str]:
    applied = (each for each in model.decisions if (each.pass_name, each.outcome) == (RELU6_TO_RELU.name, "applied"))
    return [name for decision in applied for name in decision.layers]


RELU6_TO_RELU = Pass(
    "relu6-to-relu", "Replaces Clip(0, 6) by Relu. It changes results.", Stage.FOLD, _match, default=False
)
