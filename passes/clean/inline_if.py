"""Replaces an If whose condition is known by the layers of the branch that it takes."""

from netconv.ir.assembly import released
from netconv.ir.graph import Model
from netconv.ir.inference import known_of
from netconv.ir.node import Node
from netconv.ir.operation import Operation
from netconv.ir.patch import Patch
from netconv.passes.base import Match, Pass, Stage


def _match(model: Model, node: Node) -> Match:
    if node.op != "If" or (condition := known_of(model, node.inputs[0]).value) is None or condition.size != 1:
        return None
    taken = "then_branch" if condition.item() else "else_branch"
    patch = Patch([node], f"it always takes its {taken}")
    tensors = {tensor.name: tensor for tensor in node.inputs}
    branch = released(Operation.of(node)).subgraphs[taken]
    for layer in branch.operations:
        inputs = [tensors[name] if name else None for name in layer.inputs]
        names = [name or None for name in layer.outputs]
        outputs = patch.add_with_outputs(layer.op, inputs, layer.attrs, names, name=layer.name)
        tensors.update(zip(layer.outputs, outputs, strict=True))
    for output, name in zip(node.outputs, branch.outputs, strict=True):
        if output.name:
            patch.replace(output, tensors[name])
    return patch


INLINE_IF = Pass("inline-if", "Replaces an If whose condition is constant by that branch.", Stage.CLEAN, _match)
