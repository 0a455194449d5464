"""Winograd's F(2, 3) for GPUs in one launch. It multiplies more than F(4, 3), but stores no transformed image."""

from collections.abc import Mapping

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.winograd import Patches, winograd_refusal
from netconv.kernels.gemm.weight_packing import winograd_weights

_ITEMS = 256
_BLOCK = 32
_K_TILE = 8
_LOCAL_BYTES = 32 << 10
_INSTRUCTIONS = 1000  # for a K-tile, of which 512 multiply. Finishing takes about as many.


class LocalWinogradConv(Variant[Conv]):
    name = "conv_winograd_local"
    templates = ("conv_winograd_local", "winograd_weights")
    solves = Conv
    family = "gpu"
    fails_on_outliers = True

    def refusal(self, problem: Conv, target: Target) -> str | None:
        if not target.prefers_local_memory or target.largest_group < _ITEMS or target.local_bytes < _LOCAL_BYTES:
            return "the device's work-groups or local memory do not suit it"
        if problem.groups > 1 or problem.window.size != (1, 3, 3):
            return "it takes 3x3 filters without groups"
        return winograd_refusal(problem, target)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        patches = Patches(problem, 2)
        k_tiles = ceil_div(problem.w.shape[-1], _K_TILE) + 1
        moved = 4 * (problem.x.size + problem.output.view.size + patches.weight_count)
        items = round_up(_groups(patches), target.cores) * _ITEMS
        return {(): target.gpu_cycles(items, k_tiles * _INSTRUCTIONS, 2 * k_tiles, moved)}

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        patches = Patches(problem, 2)
        builder = LaunchBuilder("conv_winograd_local", target, lanes=1)
        w, packing = winograd_weights(patches, _BLOCK, target)
        builder.tensor("x", problem.x, "ndhwc")
        builder.tensor("w", w, "")
        builder.output(problem.output)
        builder.report_mixing()
        patches.describe(builder)
        builder.pass_in(INPUTS=problem.w.shape[-1], CHANNELS=problem.w.shape[0], BLOCKS=w.shape[1])
        return [*packing, builder.launch(_groups(patches) * _ITEMS, group=(_ITEMS,))]


def _groups(patches: Patches) -> int:
    return ceil_div(patches.count, _BLOCK) * ceil_div(patches.problem.w.shape[0], _BLOCK)
