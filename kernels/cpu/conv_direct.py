"""Dense and grouped convolution for CPU devices, by register tiles."""

import math
from collections.abc import Mapping

from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import Conv
from netconv.kernels.core.sliding import describe_window, packing_refusal, zeros
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.cpu.microkernel import divide_tiles, fill_lanes, packing_cycles, tile_costs, with_weight_traffic
from netconv.kernels.generic.elementwise import with_unit_stride
from netconv.kernels.generic.packing import packed
from netconv.model.types import FLOAT32

# Finding a tap's pixels takes about as long as this many steps of the inner loop.
_TAP_OVERHEAD = 2
_UNROLLED_CHANNELS = 8


class DirectConv(Variant[Conv]):
    name = "conv_direct"
    solves = Conv
    family = "cpu"

    def refusal(self, problem: Conv, target: Target) -> str | None:
        return packing_refusal(problem)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        problem = fill_lanes(problem, target)
        depth = math.prod(problem.window.size) * (problem.w.shape[-1] + _TAP_OVERHEAD)
        costs = tile_costs(problem.pixels, depth, problem.w.shape[0] // problem.groups, target, problem.groups)
        return {
            tile: with_weight_traffic(cycles, problem.w.size) + packing_cycles(problem.w, problem.w.size)
            for tile, cycles in costs.items()
        }

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        problem = fill_lanes(problem, target)
        groups, inputs = problem.groups, problem.w.shape[-1]
        outputs = problem.w.shape[0] // groups
        x, copies = with_unit_stride(problem.x, target, FLOAT32)
        w, packing = packed(problem.w.split(0, groups, outputs), tile[1] * target.lanes, target)
        call = Call("conv_direct", target)
        call.tensor("x", x, "ndhw")
        call.tensor("w", w, "")
        call.tensor("zeros", zeros(inputs, FLOAT32), "")
        call.output(problem.output.map(lambda view: view.reshape((*view.shape[:-1], groups, outputs))))
        call.width(outputs, is_static=True)
        describe_window(call, problem)
        (call.fix if inputs <= _UNROLLED_CHANNELS else call.give)(GROUP_INPUTS=inputs)
        call.give(GROUP_BLOCKS=w.shape[1])
        sizes = divide_tiles(call, target, tile, problem.pixels, w.shape[2], groups * w.shape[1])
        return [*copies, *packing, call.launch(*sizes)]
