"""Finds the scores for cross-entropy. The loss includes a softmax, so a model's own final Softmax is skipped."""

import logging

from netconv.base.errors import NetconvError
from netconv.ir.graph import producer
from netconv.ir.node import Node, Tensor
from netconv.ir.operation import Operation
from netconv.ir.ops.shapes import product
from netconv.ir.ops.table import VIEWS
from netconv.workflows.training.tape import Tape, TapeValue

log = logging.getLogger(__name__)

_MOVES = VIEWS | {"Cast", "CastLike", "Gather"}
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def scores_of(tape: Tape, output: Tensor) -> TapeValue:
    """The Softmax's input, rearranged by the layers that follow the Softmax. Without one, the output itself."""
    moves: list[tuple[Node, Tensor]] = []
    tensor = output
    while (last := producer(tensor)) and last.op in _MOVES:
        moves.insert(0, (last, tensor))
        tensor = last.inputs[0]
    if not last or last.op != "Softmax":
        return tape.tensor(output.name)
    scores = tape.tensor(last.inputs[0].name)
    own_axis: int = last.attrs.get("axis", -1) % scores.rank
    axis: int | None = own_axis
    for node, result in moves:
        axis = (
            None
            if axis is None
            else _axis_after(node, tape.tensor(node.inputs[0].name), tape.tensor(result.name), axis)
        )
    if axis not in (1, None):
        raise NetconvError(f"The classes of {last.name!r} are not on the output's axis 1, where the loss expects them.")
    log.warning(f"The loss includes a softmax, so it takes the input of {last.name!r}.")
    if axis is None:  # the logarithms are right wherever the classes went
        scores = scores.then("LogSoftmax", axis=own_axis)
    for node, result in moves:
        operation = Operation.of(node)
        others = map(tape.tensor, operation.inputs[1 : 2 if node.op == "Dropout" else None])
        outputs = tape.add_node(node.op, [scores, *others], node.attrs, [""] * len(node.outputs))
        scores = outputs[operation.outputs.index(result.name)]
    return scores


def _axis_after(node: Node, before: TapeValue, after: TapeValue, axis: int) -> int | None:
    """Where a layer puts an axis. None if it splits or merges it, or if the sizes do not tell."""
    if node.op == "Transpose":
        return list(node.attrs.get("perm") or range(before.rank)[::-1]).index(axis)
    if node.op in _RESHAPES:
        sizes = before.dims[axis], product(before.dims[axis + 1 :])
        places = (p for p in range(after.rank) if (after.dims[p], product(after.dims[p + 1 :])) == sizes)
        return None if None in sizes or sizes[0] == 1 else next(places, None)
    picked = node.attrs.get("axis", 0) % before.rank if node.op == "Gather" else -1
    if after.rank == before.rank or axis < picked:
        return axis
    return None if axis == picked else axis + after.rank - before.rank
