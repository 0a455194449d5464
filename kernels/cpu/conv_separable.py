"""A depthwise convolution and the pointwise one after it, in one kernel for CPU devices."""

import math
from collections.abc import Mapping

from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import ConvConv
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.cpu.conv_pointwise import PointwiseConv
from netconv.kernels.cpu.microkernel import tile_costs, with_weight_traffic
from netconv.kernels.generic.conv_depthwise import DepthwiseConv, describe_depthwise
from netconv.kernels.generic.packing import packed
from netconv.model.sizes.size import at_each_size

_CHUNK_PIXELS = 112  # enough to pay for reading the pointwise weights again


class SeparableConv(Variant[ConvConv]):
    name = "conv_separable"
    solves = ConvConv
    family = "cpu"

    def refusal(self, problem: ConvConv, target: Target) -> str | None:
        if not all(view.try_reshape(_as_rows(problem)) for view in problem.output.views):
            return "it needs the output's pixels, and those of what is fused with it, evenly spaced"
        return DepthwiseConv().refusal(problem.first, target) or PointwiseConv().refusal(problem.second, target)

    def costs(self, problem: ConvConv, target: Target) -> Mapping[Tile, float]:
        """A tile is the depthwise pixels, then the pointwise rows and vectors."""
        workers, _, chunk_lines = _division(problem, target)
        rows, (pixels, columns) = chunk_lines * problem.output.shape[3], _as_rows(problem)
        (width,), filtering = min(DepthwiseConv().costs(problem.first, target).items(), key=lambda item: item[1])
        products = tile_costs(rows, problem.first.groups, columns, target)
        idle = target.cores / min(workers, target.cores)
        return {
            (width, *tile): idle * (filtering + with_weight_traffic(cycles * pixels / rows, problem.second.w.size))
            for tile, cycles in products.items()
        }

    def launches(self, problem: ConvConv, target: Target, tile: Tile) -> list[Launch]:
        pixels, rows, vectors = tile
        workers, lines_each, chunk_lines = _division(problem, target)
        pitch = ceil_div(problem.first.groups, target.lanes) * target.lanes
        w, packing = packed(problem.second.w.unsqueeze(0), vectors * target.lanes, target)
        call = Call("conv_separable", target)
        copies = describe_depthwise(call, problem.first, target, pixels)
        call.inner_output(problem.first.output)
        call.tensor("w", w, "")
        scratch = View.empty((workers, chunk_lines * problem.output.shape[3], pitch))
        call.tensor("scratch", scratch, ["worker", "pixel"], written=True)
        call.output(problem.output.map(lambda view: view.reshape(_as_rows(problem))))
        call.width(problem.output.shape[-1], is_static=True)
        call.fix(TILE_ROWS=rows, TILE_VECTORS=vectors)
        call.give(LINES_EACH=lines_each, CHUNK_LINES=chunk_lines, BLOCKS=w.shape[1])
        return [*copies, *packing, call.launch(workers)]


def _as_rows(problem: ConvConv) -> tuple[int, int]:
    return problem.second.pixels, problem.output.shape[-1]


def _division(problem: ConvConv, target: Target) -> tuple[int, int, int]:
    """How many work-items, the lines of each, and the lines in a chunk."""
    return _divide_lines(math.prod(problem.output.shape[:3]), problem.output.shape[3], target)


@at_each_size
def _divide_lines(lines: int, width: int, target: Target) -> tuple[int, int, int]:
    chunk_lines = ceil_div(_CHUNK_PIXELS, width)
    lines_each = ceil_div(lines, target.workers(ceil_div(lines, chunk_lines)))
    return ceil_div(lines, lines_each), lines_each, ceil_div(lines_each, ceil_div(lines_each, chunk_lines))
