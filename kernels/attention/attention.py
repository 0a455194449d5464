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
    builder: LaunchBuilder, problem: Attention, target: Target, *, vectors: bool
) -> tuple[range, list[Launch]]:
    """Passes the operands. Returns the axes that number the keys' heads, and the launches that must come first.

    A head's ROWS are the QUERIES of each member of its group, one member after the other.
    """
    *heads, _, queries, head_size = problem.q.shape
    axes = range(len(heads))
    copies = []
    for name, view, inner in (
        ("q", problem.q, ["member", "row"]),
        ("k", problem.k, ["key"]),
        ("v", problem.v, ["key"]),
    ):
        view, copy = with_unit_stride(view, target)
        builder.tensor(name, view, [*axes, *inner])
        copies += copy
    for name, output in (("SCORES", problem.scores), ("WEIGHTS", problem.weights)):
        builder.inner_output(output, name, vectors=vectors)
        builder.width(output.shape[-1], is_static=False, prefix=f"{name}_")
    builder.output(problem.output, vectors=vectors)
    builder.width(problem.v.shape[-1], is_static=True)
    builder.define(HEAD_SIZE=head_size, HEAD_TAIL=head_size % builder.lanes)
    builder.pass_each("EXTENT_", axes, heads)
    builder.pass_in(KEYS=problem.k.shape[-2], QUERIES=queries, ROWS=problem.rows, HEADS=math.prod(heads))
    return axes, copies
