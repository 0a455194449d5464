"""A network's first convolution, for CPU devices.

With so few channels, `conv_direct` would spend most of its time on the addresses of taps.
"""

import math
from collections.abc import Mapping

from netconv.ir.types import FLOAT32, INT32, UINT8
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Conv
from netconv.kernels.core.sliding import describe_window, is_planar, packing_refusal
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.gemm.cpu_tiling import fills_tile, tile_costs
from netconv.kernels.gemm.operands import FloatOperands, PackedOperands, in_floats, inexact_refusal, operands_of
from netconv.kernels.gemm.weight_packing import packed

_MOST_INPUTS = 4
_MOST_PIXELS = 14
_UNROLLED_TAPS, _UNROLLED_COST = 7, 0.88


class StemConv(Variant[Conv]):
    name = "conv_stem"
    templates = ("conv_stem",)
    solves = Conv
    family = "cpu"

    def refusal(self, problem: Conv, target: Target) -> str | None:
        if problem.groups > 1 or problem.x.shape[-1] > _MOST_INPUTS or not is_planar(problem):
            return f"it takes images of up to {_MOST_INPUTS} channels, without groups"
        return packing_refusal(problem) or inexact_refusal(problem)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        batch, _, height, width, channels = problem.output.shape
        steps = math.prod(problem.window.size) * _operands(problem, target).steps(problem.x.shape[-1])
        costs = tile_costs(width, steps, channels, target, batch * height, _MOST_PIXELS)
        copying = problem.x.size * target.cpu_costs.stem_input
        return {
            tile: copying + cycles * (_UNROLLED_COST if _unrolls_taps(problem, target, tile) else 1)
            for tile, cycles in costs.items()
        }

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        batch, _, height, width, channels = problem.output.shape
        x = problem.x.at(1, 0)
        window = problem.window
        lines = batch * height
        reach = window.span(1, 1)
        pitch = round_up(window.span(2, round_up(width, tile[0])), target.lanes)
        lines_each = ceil_div(lines, target.workers(lines))
        workers = ceil_div(lines, lines_each)
        operands = _operands(problem, target)
        panel = tile[1] * target.lanes
        builder = operands.builder("conv_stem")
        builder.defines_channels = True
        w = operands.weights(
            builder,
            (problem if isinstance(operands, PackedOperands) else in_floats(builder, problem)).w.unsqueeze(0),
            panel,
        )
        ring = View.empty(
            (workers, reach, w.shape[-1], pitch), INT32 if isinstance(operands, PackedOperands) else FLOAT32
        )
        builder.tensor("x", x, "nhwc")
        builder.tensor("ring", ring, ["worker"], written=True)
        w, packing = packed(w.move(-1, 2), panel, target)
        builder.tensor("w", w, "")
        builder.output(problem.output)
        builder.width(channels, is_static=True)
        describe_window(builder, problem)
        builder.define(TILE_ROWS=tile[0], TILE_VECTORS=tile[1], INPUTS=ring.shape[2], CHANNELS=x.shape[-1])
        builder.define(FULL_TILES=fills_tile(width, tile[0]))
        builder.pass_in(LINES_EACH=lines_each, PITCH=pitch)
        return [*packing, builder.launch(workers, unrolls_taps=_unrolls_taps(problem, target, tile))]


def _unrolls_taps(problem: Conv, target: Target, tile: Tile) -> bool:
    """Unrolled, the taps of a line share their inputs. Each takes a register, unless only one vector uses it."""
    rows, vectors = tile
    inputs = 0 if vectors == 1 and target.registers > 16 else problem.window.span(2, rows)
    return problem.window.size[-1] <= _UNROLLED_TAPS and (rows + 2) * vectors + inputs < target.registers


def _operands(problem: Conv, target: Target) -> FloatOperands:
    """Chooses packed integers only where one lane holds a whole pixel, since floats are faster otherwise."""
    operands = operands_of(problem, target)
    return operands if isinstance(operands, PackedOperands) and operands.dtype == UINT8 else FloatOperands(target)
