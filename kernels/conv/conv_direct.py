"""Dense and grouped convolution for CPU devices, by register tiles."""

import math
from collections.abc import Mapping

from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Conv, IntegerConv
from netconv.kernels.core.sliding import describe_window, packing_refusal
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.gemm.cpu_tiling import divide_tiles, fill_lanes, packing_cycles, tile_costs, with_weight_traffic
from netconv.kernels.gemm.operands import operands_of
from netconv.kernels.gemm.weight_packing import packed

_UNROLLED_K = 8


class DirectConv(Variant[Conv]):
    name = "conv_direct"
    templates = ("conv_direct",)
    solves = Conv
    family = "cpu"

    def refusal(self, problem: Conv, target: Target) -> str | None:
        return packing_refusal(problem)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        problem = fill_lanes(problem, target)
        operands = operands_of(problem, target)
        taps = math.prod(problem.window.size)
        k = taps * operands.steps(problem.w.shape[-1])
        costs = tile_costs(problem.pixels, k, problem.w.shape[0] // problem.groups, target, problem.groups, taps=taps)
        return {
            tile: with_weight_traffic(cycles, operands.packed_length(problem.w.size), target)
            + packing_cycles(problem.w, problem.w.size)
            for tile, cycles in costs.items()
        }

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        given = problem
        problem = fill_lanes(problem, target)
        groups, inputs = problem.groups, problem.w.shape[-1]
        outputs = problem.w.shape[0] // groups
        operands = operands_of(problem, target)
        panel = tile[1] * target.lanes
        builder = operands.builder("conv_direct")
        packed_k = operands.packed_length(inputs)
        copies = operands.inputs(builder, "x", problem.x.split(-1, groups, inputs), [*"ndhw", "group"])
        copies += operands.padding(builder, inputs)
        w, packing = packed(operands.weights(builder, problem.w.split(0, groups, outputs), panel), panel, target)
        builder.tensor("w", w, "")
        if problem is not given and not isinstance(problem, IntegerConv):
            builder.report_mixing()
        builder.output(problem.output.map(lambda view: view.reshape((*view.shape[:-1], groups, outputs))))
        builder.width(outputs, is_static=True)
        describe_window(builder, problem)
        builder.define_if(packed_k <= _UNROLLED_K, GROUP_INPUTS=packed_k)
        builder.pass_in(GROUP_BLOCKS=w.shape[1])
        sizes = divide_tiles(builder, target, tile, problem.pixels, w.shape[2], groups * w.shape[1])
        return [*copies, *packing, builder.launch(*sizes)]
