"""Lists where a vector is not zero."""

from netconv.ir.types import INT32
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Compact
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View

_MOST_PARTS = 1024  # each adds up the counts of those before it


class CompactKernel(Variant[Compact]):
    name = "compact"
    templates = ("compact",)
    solves = Compact
    takes_float64 = True

    def launches(self, problem: Compact, target: Target, tile: Tile) -> list[Launch]:
        parts = min(target.parts(problem.x.size), _MOST_PARTS)
        counts = View.empty((parts,), INT32)
        launches = []
        for only_counts in (True, False) if parts > 1 else (False,):
            builder = LaunchBuilder("compact", target, lanes=1)
            builder.tensor("x", problem.x)
            if parts > 1:
                builder.tensor("counts", counts, written=only_counts)
            if not only_counts:
                builder.tensor("positions", problem.positions, (), written=True)
                builder.tensor("y", problem.output.view, (), written=True)
            builder.pass_in(WIDTH=problem.x.size, PARTS=parts, SPAN=ceil_div(problem.x.size, parts))
            launches.append(builder.launch(parts, only_counts=only_counts, has_counts=parts > 1))
        return launches
