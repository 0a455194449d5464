"""Finds the scores for cross-entropy, and the axis on which a model seems to have its classes."""

import logging
from collections.abc import Collection

from netconv.base.errors import NetconvError
from netconv.ir.graph import producer
from netconv.ir.node import Node, Tensor
from netconv.ir.operation import Operation
from netconv.ir.ops.shapes import product
from netconv.ir.ops.table import ELEMENTWISE, LINEAR, VIEWS
from netconv.workflows.training.tape import Tape, TapeValue

log = logging.getLogger(__name__)

_MOVES = VIEWS | {"Cast", "CastLike", "Gather"}
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_KEEP_AXES = ELEMENTWISE | {"AveragePool", "BatchNormalization", "GlobalAveragePool", "LogSoftmax", "Resize", "Softmax"}

Moves = list[tuple[Node, Tensor]]  # layers in order, each with the output that is followed


def scores_of(tape: Tape, output: Tensor, class_axis: int) -> TapeValue:
    """The loss includes a softmax, so this is the input of a final Softmax, rearranged by the layers that follow that.

    Without one, it is the output itself.
    """
    last, moves = _trace_back(output, _MOVES)
    if not last or last.op != "Softmax":
        return tape.tensor(output.name)
    scores = tape.tensor(last.inputs[0].name)
    own_axis: int = last.attrs.get("axis", -1) % scores.rank
    axis = _follow_axis(tape, moves, own_axis)
    if axis not in (class_axis, None):
        raise NetconvError(
            f"The classes of {last.name!r} are not on the output's axis {class_axis}, where the loss expects them. "
            f"Give --class-axis {axis}."
        )
    log.warning(f"The loss includes a softmax, so it takes the input of {last.name!r}.")
    if axis is None:  # the logarithms are right wherever the classes went
        scores = scores.then("LogSoftmax", axis=own_axis)
    for node, result in moves:
        operation = Operation.of(node)
        others = map(tape.tensor, operation.inputs[1 : 2 if node.op == "Dropout" else None])
        outputs = tape.add_node(node.op, [scores, *others], node.attrs, [""] * len(node.outputs))
        scores = outputs[operation.outputs.index(result.name)]
    return scores


def feature_axis(tape: Tape, output: Tensor) -> int | None:
    """The output's axis that has the channels of the last convolution, or the features of the last product."""
    last, moves = _trace_back(output, _MOVES | _KEEP_AXES)
    if not last or last.op not in LINEAR or (shape := tape.tensor(last.outputs[0].name).type.shape) is None:
        return None
    return _follow_axis(tape, moves, 1 if "Conv" in last.op else len(shape) - 1)


def _trace_back(tensor: Tensor, through: Collection[str]) -> tuple[Node | None, Moves]:
    """Goes back along the data. Returns the first layer of another kind, and those after it."""
    moves: Moves = []
    while (last := producer(tensor)) and last.op in through:
        moves.insert(0, (last, tensor))
        tensor = _data_of(last)
    return last, moves


def _data_of(node: Node) -> Tensor:
    """The first input, unless that is such a thing as a bias."""
    return next(filter(producer, node.inputs), node.inputs[0]) if node.op in ELEMENTWISE else node.inputs[0]


def _follow_axis(tape: Tape, moves: Moves, axis: int) -> int | None:
    for node, result in moves:
        before, after = tape.tensor(_data_of(node).name), tape.tensor(result.name)
        if None in (before.type.shape, after.type.shape) or (moved := _axis_after(node, before, after, axis)) is None:
            return None
        axis = moved
    return axis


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
