"""The positions of a row's K best elements."""

from netconv.kernels.core.formula import RESULT, VALUE_TYPES
from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import TopK
from netconv.kernels.core.rows import launch_by_rows
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant


class TopKKernel(Variant[TopK]):
    name = "top_k"
    solves = TopK

    def launches(self, problem: TopK, target: Target, tile: Tile) -> list[Launch]:
        assert problem.output.expression is RESULT  # the output is also the kernel's heap
        call = Call("top_k", target, lanes=1)
        call.fix(VALUE_TYPE=VALUE_TYPES[problem.x.dtype.name], LARGEST=problem.largest)
        call.give(K=problem.output.shape[-1])
        return [launch_by_rows(call, target, problem.x, problem.output)]
