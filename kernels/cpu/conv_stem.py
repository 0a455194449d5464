"""A network's first convolution, for CPU devices. With so few channels, `conv_direct` would mostly find its taps."""

from collections.abc import Mapping

from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import Conv
from netconv.kernels.core.sliding import describe_window, is_planar, packing_refusal
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.cpu.microkernel import tile_costs
from netconv.kernels.generic.packing import packed

_MOST_INPUTS = 4
_MOST_PIXELS = 14


class StemConv(Variant[Conv]):
    name = "conv_stem"
    solves = Conv
    family = "cpu"

    def refusal(self, problem: Conv, target: Target) -> str | None:
        if problem.groups > 1 or problem.x.shape[-1] > _MOST_INPUTS or not is_planar(problem):
            return f"it takes images of up to {_MOST_INPUTS} channels, without groups"
        return packing_refusal(problem)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        batch, _, height, width, channels = problem.output.shape
        return tile_costs(width, problem.w.size // channels, channels, target, batch * height, _MOST_PIXELS)

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        batch, _, height, width, channels = problem.output.shape
        x, window, lines = problem.x.at(1, 0), problem.window, batch * height
        reach, pitch = window.span(1, 1), round_up(window.span(2, round_up(width, tile[0])), target.lanes)
        lines_each = target.share(lines, width * channels)
        workers = ceil_div(lines, lines_each)
        call = Call("conv_stem", target)
        call.tensor("x", x, "nhwc")
        call.tensor("ring", View.empty((workers, reach, x.shape[-1], pitch)), ["worker"], written=True)
        w, packing = packed(problem.w.move(-1, 1).unsqueeze(0), tile[1] * target.lanes, target)
        call.tensor("w", w, "")
        call.output(problem.output)
        call.width(channels, is_static=True)
        describe_window(call, problem)
        call.fix(TILE_ROWS=tile[0], TILE_VECTORS=tile[1], INPUTS=x.shape[-1])
        call.give(LINES_EACH=lines_each, PITCH=pitch)
        return [*packing, call.launch(workers)]
