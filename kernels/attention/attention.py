"""The parameters that both families' attention kernels take."""

import math

from netconv.ir.sizes.size import varies
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Attention
from netconv.kernels.core.sliding import float_refusal
from netconv.kernels.core.target import Target
from netconv.kernels.elementwise.elementwise import with_unit_stride


def attention_refusal(problem: Attention) -> str | None:
    outputs = problem.scores, problem.weights, problem.output
    if refusal := next(filter(None, (float_refusal(problem.q, output) for output in outputs)), None):
        return refusal
    return "the size of a head varies" if varies(problem.q.shape[-1]) or varies(problem.v.shape[-1]) else None


def describe_attention(
    call: LaunchBuilder, problem: Attention, target: Target, *, vectors: bool
) -> tuple[range, list[Launch]]:
    """Returns the axes that number the keys' heads, and the launches that must come first.

    A head's ROWS are the QUERIES of each member of its group in turn.
    """
    *heads, _, queries, depth = problem.q.shape
    axes, copies = range(len(heads)), []
    for name, view, inner in (
        ("q", problem.q, ["member", "row"]),
        ("k", problem.k, ["key"]),
        ("v", problem.v, ["key"]),
    ):
        view, copy = with_unit_stride(view, target)
        call.tensor(name, view, [*axes, *inner])
        copies += copy
    for name, output in (("SCORES", problem.scores), ("WEIGHTS", problem.weights)):
        call.inner_output(output, name, vectors=vectors)
        call.width(output.shape[-1], is_static=False, prefix=f"{name}_")
    call.output(problem.output, vectors=vectors)
    call.width(problem.v.shape[-1], is_static=True)
    call.fix(DEPTH=depth, DEPTH_TAIL=depth % call.lanes)
    call.give_each("EXTENT_", axes, heads)
    call.give(KEYS=problem.k.shape[-2], QUERIES=queries, ROWS=problem.rows, HEADS=math.prod(heads))
    return axes, copies
