"""The scale and the zero point of a tensor that is quantized as the model runs."""

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import QuantizationRange
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View


class QuantizationRangeKernel(Variant[QuantizationRange]):
    name = "quantization_range"
    solves = QuantizationRange

    def launches(self, problem: QuantizationRange, target: Target, tile: Tile) -> list[Launch]:
        x, launches = problem.x, list[Launch]()
        while True:
            call, parts = LaunchBuilder(self.name, target), target.parts(x.size // target.lanes)
            call.tensor("x", x, "")
            call.width(x.size, is_static=False)
            call.give(PARTS=parts, SPAN=round_up(ceil_div(x.size, parts), call.lanes))
            if parts == 1:
                call.tensor("zero", problem.zero, "", written=True)
                call.output(problem.output, vectors=False)
                return [*launches, call.launch(1)]
            call.tensor("extremes", x := View.empty((2 * parts,)), "", written=True)
            launches.append(call.launch(parts))
