"""The scale and the zero point of a tensor that is quantized as the model runs."""

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import QuantizationRange
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View


class QuantizationRangeKernel(Variant[QuantizationRange]):
    name = "quantization_range"
    templates = ("quantization_range",)
    solves = QuantizationRange

    def launches(self, problem: QuantizationRange, target: Target, tile: Tile) -> list[Launch]:
        x = problem.x
        launches: list[Launch] = []
        while True:
            builder = LaunchBuilder(self.name, target)
            parts = target.parts(x.size // target.lanes)
            builder.tensor("x", x, "")
            builder.width(x.size, is_static=False)
            builder.pass_in(PARTS=parts, SPAN=round_up(ceil_div(x.size, parts), builder.lanes))
            if parts == 1:
                builder.tensor("zero", problem.zero, "", written=True)
                builder.output(problem.output, vectors=False)
                return [*launches, builder.launch(1)]
            x = View.empty((2 * parts,))  # each part's extremes, which the next launch reduces
            builder.tensor("extremes", x, "", written=True)
            launches.append(builder.launch(parts))
