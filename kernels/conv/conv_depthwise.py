"""Depthwise convolution: vectors run along the channels. A tile is the pixels of a line that share their loads."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from netconv.ir.sizes.size import varies
from netconv.ir.types import Array
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv
from netconv.kernels.core.sliding import describe_window, launch_by_lines, packing_refusal
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import with_unit_stride
from netconv.kernels.gemm.operands import in_floats, inexact_refusal
from netconv.kernels.gemm.weight_packing import packed

_TILE_PIXELS = (7, 4)
_FURTHER_TILE_PIXELS = (14, 10, 8, 5)  # for widths that do not vary
_GPU_TILE_PIXELS = (4, 2, 1)
_STREAMS = 16
_WIDEST_SPAN = 96  # the inputs that a tile reads in one line are unrolled


class DepthwiseConv(Variant[Conv]):
    name = "conv_depthwise"
    templates = ("conv_depthwise",)
    solves = Conv

    def refusal(self, problem: Conv, target: Target) -> str | None:
        group = problem.w.shape[-1]
        if problem.w.shape[0] != problem.x.shape[-1] or (group > 1 and not _takes_turns(problem, target)):
            return "it takes one filter for each channel, or on a CPU float groups that divide a vector"
        window = problem.window
        if max(_TILE_PIXELS) * window.strides[-1] + (window.size[-1] - 1) * window.dilations[-1] > _WIDEST_SPAN:
            return "its window is too wide"
        return packing_refusal(problem) or inexact_refusal(problem)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        if target.family == "gpu":
            gpu_tiles = (2,) if target.sizes_vary else _GPU_TILE_PIXELS
            return {(pixels,): _gpu_cycles(problem, target, pixels) for pixels in gpu_tiles}
        further = () if target.sizes_vary else _FURTHER_TILE_PIXELS
        fitting = [pixels for pixels in further if pixels + problem.window.size[-1] < target.registers]
        return {(pixels,): _cpu_cycles(problem, target, pixels) for pixels in (*_TILE_PIXELS, *fitting)}

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        builder = LaunchBuilder("conv_depthwise", target, defines_channels=target.family == "cpu")
        copies = describe_depthwise(builder, in_floats(builder, problem), target, tile[0])
        builder.output(problem.output)
        return [*copies, launch_by_lines(builder, target, problem, tile[0], **tile_forms(problem, target, tile[0]))]


def _takes_turns(problem: Conv, target: Target) -> bool:
    """Whether groups of several channels can take the turns of depthwise_tile.cl."""
    is_float = problem.w.is_constant and not isinstance(problem, IntegerConv)
    return is_float and problem.groups > 1 and target.family == "cpu" and target.lanes % problem.w.shape[-1] == 0


def tile_forms(problem: Conv, target: Target, pixels: int) -> dict[str, Any]:
    """Returns the context of depthwise_tile.cl: which forms of the tile the program needs, and its turns."""
    width = problem.output.shape[3]
    line_varies = any(map(varies, (width, *_edges(problem))))
    has_whole_tiles = target.family == "cpu" and (line_varies or width >= pixels)
    has_checked_tiles = line_varies or not has_whole_tiles
    return {"has_whole_tiles": has_whole_tiles, "has_checked_tiles": has_checked_tiles, "turns": problem.w.shape[-1]}


def _edges(problem: Conv) -> tuple[int, int]:
    """Returns how far the windows reach beyond each end of a line. Only the output's width tells that for its end."""
    before = problem.window.pads_before[-1]
    return before, problem.window.span(2, problem.output.shape[3]) - before - problem.x.shape[3]


def _cpu_cycles(problem: Conv, target: Target, pixels: int) -> float:
    each = target.cpu_costs
    channels, *tap_lines, taps, turns = problem.w.shape
    loads = problem.window.span(2, pixels) + taps
    line = max(pixels * taps / 2, loads / 2, 4 * taps) + loads * each.filter_load + each.filter_line
    line += max(problem.window.span(2, pixels) - _STREAMS, 0) * each.long_filter_load
    tile = turns * math.prod(tap_lines) * line + pixels * (each.filter_store + (turns - 1) * each.filter_turn)
    width = math.prod(_TILE_PIXELS) if target.sizes_vary else problem.output.shape[3]
    return problem.pixels / width * ceil_div(width, pixels) * ceil_div(channels, target.lanes) * tile


def _gpu_cycles(problem: Conv, target: Target, pixels: int) -> float:
    *lines, width, channels = problem.output.shape
    items = math.prod(lines) * ceil_div(width, pixels) * ceil_div(channels, target.lanes)
    *tap_lines, taps = problem.window.size
    loads = (pixels - 1) * problem.window.strides[-1] + 2 * taps
    instructions = 60 + math.prod(tap_lines) * (8 * loads + target.lanes * pixels * taps)
    moved = sum(view.size * view.dtype.itemsize for view in (problem.x, problem.output.view))
    return target.gpu_cycles(items, instructions, math.prod(tap_lines), moved)


def describe_depthwise(builder: LaunchBuilder, problem: Conv, target: Target, pixels: int) -> list[Launch]:
    """Passes what depthwise_tile.cl needs. Returns the launches that must come first."""
    x, copies = with_unit_stride(problem.x, target)
    builder.tensor("x", x, "ndhw")
    return copies + describe_filters(builder, problem, target, pixels)


def describe_filters(builder: LaunchBuilder, problem: Conv, target: Target, pixels: int) -> list[Launch]:
    """Passes the packed filters and the window. Returns the launches that pack them, if any."""
    if target.family == "cpu":  # a work-item reads all taps of a vector in order
        panel = target.lanes
        builder.define(FILTER_CHANNEL=math.prod(problem.w.shape[1:]), FILTER_TAP=panel)
    else:  # neighbouring work-items read one tap of neighbouring vectors
        panel = round_up(problem.groups, target.lanes)
        builder.define(FILTER_CHANNEL=1)
        builder.pass_in(FILTER_TAP=panel)
    filters, packing = packed(_by_turns(problem.w).unsqueeze(0), panel, target)
    builder.tensor("filters", filters, "")
    builder.width(problem.w.shape[0], is_static=True, prefix="INNER_")
    describe_window(builder, problem)
    builder.define(TILE_PIXELS=pixels)
    if target.family == "cpu":
        usual = problem.window.span(2, 1) // 2  # the kernel checks all inputs of a line whose edges are longer
        builder.define_each("EDGE_", ("BEFORE", "AFTER"), (usual if varies(edge) else edge for edge in _edges(problem)))
    return packing


def _by_turns(w: View) -> View:
    """Returns [output, taps..., input of its group] as [input, turn, taps...]."""
    channels, *taps, group = w.shape
    if group == 1:
        return w

    def arrange(values: Array) -> Array:
        inputs, turns = np.ogrid[:channels, :group]
        outputs = inputs - inputs % group + (inputs - 1 - turns) % group  # where the sum ends after the further turns
        return np.asarray(np.moveaxis(values, -1, 1)[outputs, inputs % group])

    return w.derive("by turns", (channels, group, *taps), arrange, w.dtype)
