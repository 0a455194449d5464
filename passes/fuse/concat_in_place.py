"""Lets the producers of a Concat's inputs write straight into its output.

Every kernel writes through a strided view, so this holds on any axis, at any batch and size.
An input that cannot be placed is still copied; `netconv.ir.placement` says which.
"""

from collections.abc import Mapping

from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.passes.base import Match, Partial, Pass, Refusal, Rewrite, Stage


def _match(model: Model, node: Node) -> Match:
    if node.op != "Concat" or len(model.group(node)) > 1:
        return None
    producers = {
        position: model.group(tensor.inputs[0]) for position, tensor in enumerate(node.inputs) if tensor.inputs
    }
    return Partial(producers, lambda excluded: _place(model, node, excluded))


def _place(model: Model, node: Node, excluded: Mapping[int, str]) -> Rewrite | Refusal:
    proposal = model.placement.propose(node, excluded)
    reason = "; ".join(f"input {position} is copied: {why}" for position, why in proposal.copied.items())
    if len(proposal.copied) == len(node.inputs):
        return Refusal([node], reason)
    return Rewrite([node], lambda: model.placement.accept(node, proposal), reason=reason)


CONCAT_IN_PLACE = Pass(
    "concat-in-place", "Lets producers write straight into the Concat's output.", Stage.PLACE, _match
)
