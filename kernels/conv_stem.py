"""A network's first convolution, for CPU devices. With so few channels, `conv_direct` would mostly find its taps."""

from collections.abc import Mapping

from netconv.kernels.launch import Call, Launch
from netconv.kernels.problems import Conv
from netconv.kernels.register_tile import pack_weights, tile_costs
from netconv.kernels.sliding import describe_window, is_planar, packing_refusal
from netconv.kernels.target import Target, ceil_div
from netconv.kernels.variant import Tile, Variant
from netconv.kernels.view import View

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
        planes, padding = _padded_planes(problem, target, ceil_div(width, tile[0]) * tile[0])
        lines_each = target.share(batch * height, width * channels)
        call = Call("conv_stem", target)
        call.tensor("x", planes, "nch")
        call.tensor("w", pack_weights(problem.w.move(-1, 1).unsqueeze(0), tile[1] * target.lanes), "")
        call.output(problem.output)
        call.width(channels, is_static=True)
        describe_window(call, problem)
        call.fix(TILE_ROWS=tile[0], TILE_VECTORS=tile[1], INPUTS=planes.shape[1])
        call.give(LINES_EACH=lines_each)
        return [padding, call.launch(ceil_div(batch * height, lines_each))]


def _padded_planes(problem: Conv, target: Target, tiled_width: int) -> tuple[View, Launch]:
    x, window = problem.x.at(1, 0).move(-1, 1), problem.window
    height, width = (
        (outputs - 1) * window.strides[axis] + (window.size[axis] - 1) * window.dilations[axis] + 1
        for axis, outputs in ((1, problem.output.shape[2]), (2, tiled_width))
    )
    pitch = ceil_div(width, target.lanes) * target.lanes
    planes = View.empty((*x.shape[:2], height, pitch))
    lines = planes.size // pitch
    lines_each = target.share(lines, pitch // target.lanes)
    call = Call("pad_planes", target)
    call.tensor("x", x, "nchw")
    call.tensor("y", planes, "", written=True)
    call.give(IN_H=x.shape[2], IN_W=x.shape[3], PAD_H=window.pads_before[1], PAD_W=window.pads_before[2])
    call.give(INPUTS=x.shape[1], HEIGHT=height, PITCH=pitch, LINES=lines, LINES_EACH=lines_each)
    return planes, call.launch(ceil_div(lines, lines_each))
