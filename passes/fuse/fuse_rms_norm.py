"""Runs x / sqrt(mean(x^2) + epsilon) * scale as one kernel, however the part after the mean is written."""

from netconv.ir.graph import Model, constant_value, optional_input, producer
from netconv.ir.node import Node
from netconv.ir.ops.table import ELEMENTWISE
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fuse.joining import fuse_pattern, is_single

_LONGEST_TAIL = 8


def _match(model: Model, node: Node) -> Match:
    square = producer(node.inputs[0]) if node.op == "ReduceMean" and node.attrs.get("keepdims", 1) else None
    if square is None or square.op not in ("Mul", "Pow"):
        return None
    x, other = square.inputs
    axes = constant_value(optional_input(node, 1))
    is_square = other is x if square.op == "Mul" else is_single(other) and constant_value(other) == 2
    if not is_square or axes is None or axes.tolist() not in ([-1], [len(x.shape or ()) - 1]):
        return None
    members = [square, node]
    has_x = False  # whether a member has applied the mean to x yet
    while model.readers(value := members[-1].outputs[0]) == 1 and value.outputs and len(members) < 2 + _LONGEST_TAIL:
        reader = value.outputs[0]
        others = [tensor for tensor in reader.inputs if tensor is not value and tensor is not x]
        is_row = reader.op in ("Add", "Mul") and all(len(tensor.shape or (1, 1)) == 1 for tensor in others)
        if not (is_row if has_x else reader.op in ELEMENTWISE and all(map(is_single, others))):
            break
        has_x = has_x or any(tensor is x for tensor in reader.inputs)
        members.append(reader)
    return fuse_pattern(model, "rms_norm", members, members[-1]) if has_x else None


FUSE_RMS_NORM = Pass("fuse-rms-norm", "Runs a decomposed RMSNorm as one kernel.", Stage.PATTERN, _match)
