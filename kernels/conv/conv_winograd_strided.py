"""Winograd's method for a strided convolution on CPU devices, such as a network's first.

Each block of stride by stride pixels is gathered into the channels of one pixel, leaving a small filter at stride 1.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from netconv.ir.types import Array
from netconv.ir.windows import Window
from netconv.kernels.conv.conv_winograd import WinogradConv
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv
from netconv.kernels.core.sliding import describe_window, is_planar
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View

_COPY_CYCLES = 1.5  # for each element


class StridedWinogradConv(Variant[Conv]):
    name = "conv_winograd_strided"
    templates = ("space_to_depth", "conv_winograd")
    solves = Conv
    family = "cpu"
    fails_on_outliers = True

    def refusal(self, problem: Conv, target: Target) -> str | None:
        window = problem.window
        if problem.groups > 1 or not is_planar(problem) or {*window.dilations} != {1} or max(window.strides) == 1:
            return "it takes strided filters on images, without groups or dilation"
        if not problem.w.is_constant or problem.x.dtype.kind != "f":
            return "it takes constant floating-point weights"
        if any(ceil_div(window.size[axis], window.strides[axis]) < 3 for axis in (1, 2)):
            return "it takes filters that are more than two strides wide"
        return WinogradConv().refusal(_gathered(problem, target), target)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        gathered = _gathered(problem, target)
        costs = WinogradConv().costs(gathered, target)
        return {tile: cycles + _COPY_CYCLES * gathered.x.size for tile, cycles in costs.items()}

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        gathered = _gathered(problem, target)
        builder = LaunchBuilder("space_to_depth", target)
        batch, _, height, width, channels = gathered.x.shape
        lines_each = target.share(batch * height, width * channels)
        builder.tensor("x", problem.x, "ndhwc")
        builder.tensor("y", gathered.x, "ndhw", written=True)
        describe_window(builder, problem)
        builder.define(CHANNELS=problem.x.shape[-1])
        builder.pass_in(BLOCKS_H=height, BLOCKS_W=width, LINES_EACH=lines_each)
        return [builder.launch(ceil_div(batch * height, lines_each)), *WinogradConv().launches(gathered, target, tile)]


def _gathered(problem: Conv, target: Target) -> Conv:
    """Returns the equivalent convolution at stride 1.

    Its input includes the padding, and its filter has zeros where the blocks reach past the original filter.
    """
    batch, _, height, width, outputs = problem.output.shape
    _, down, across = problem.window.strides
    rows, columns = map(ceil_div, problem.window.size[1:], (down, across))
    channels = down * across * problem.x.shape[-1]

    def gather(values: Array) -> Array:
        extra = rows * down - values.shape[2], columns * across - values.shape[3]
        padded = np.pad(values[:, 0], ((0, 0), (0, extra[0]), (0, extra[1]), (0, 0)))
        return padded.reshape(outputs, rows, down, columns, -1).swapaxes(2, 3).reshape(outputs, 1, rows, columns, -1)

    w = problem.w.derive(("blocks", down, across), (outputs, 1, rows, columns, channels), gather)
    x = View.empty((batch, 1, height + rows - 1, width + columns - 1, channels))
    return replace(problem, x=x, w=w, window=Window((rows, columns), (1, 1), (1, 1), (0, 0), (0, 0)).with_rank(3))
