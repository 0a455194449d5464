"""A dense layer on one row, for CPU devices. It is bound by memory, so it reads no weights for a ReLU's zeros.

A tile is the columns of a panel. Panels are wide, since the prefetcher reads past the end of each row.
"""

import math
from collections.abc import Mapping

import numpy as np

from netconv.ir.sizes.size import found_equal
from netconv.ir.types import FLOAT32, INT32, UINT8, Array
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import MatMul
from netconv.kernels.core.sliding import float_refusal
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import with_unit_stride
from netconv.kernels.gemm.cpu_tiling import with_weight_traffic
from netconv.kernels.gemm.weight_packing import packed

_PANELS = (128, 256, 512, 1024)
_OVERREAD = 64  # floats that memory delivers past the end of a row


class SparseGemm(Variant[MatMul]):
    name = "gemm_sparse"
    templates = ("gemm_sparse",)
    solves = MatMul
    family = "cpu"

    def refusal(self, problem: MatMul, target: Target) -> str | None:
        if problem.density == 1 or not found_equal(math.prod(problem.output.shape[:-1]), 1):
            return "it takes one row, in which a ReLU has left zeros"
        if not problem.has_weights or not problem.b.size or target.sizes_vary:
            return "it takes constant weights, in a model whose sizes do not vary"
        return float_refusal(problem.a, problem.output)

    def costs(self, problem: MatMul, target: Target) -> Mapping[Tile, float]:
        k, columns = problem.b.shape[-2:]
        each = {panel: ceil_div(ceil_div(columns, panel), target.cores) * (panel + _OVERREAD) for panel in _PANELS}
        read = {panel: round(k * problem.density) * target.cores * width for panel, width in each.items()}
        return {(panel,): with_weight_traffic(count / target.lanes, count, target) for panel, count in read.items()}

    def launches(self, problem: MatMul, target: Target, tile: Tile) -> list[Launch]:
        (panel,) = tile
        b = problem.b.at(0, 0).at(0, 0)
        k, columns = b.shape
        a, copies = with_unit_stride(problem.a, target, FLOAT32)
        w, _ = packed(b.move(-1, 0).unsqueeze(0), panel, target)
        panels_each = ceil_div(w.shape[1], 2 * target.cores)
        workers = ceil_div(w.shape[1], panels_each)
        builder = LaunchBuilder("gemm_sparse", target)
        builder.tensor("a", a, "")
        builder.tensor("w", w, "")
        builder.tensor("unskippable", b.derive("not finite", (k,), _are_not_finite, UINT8), "")
        builder.tensor("listed", View.empty((workers, k), INT32), ["worker"], written=True)
        builder.output(problem.output)
        builder.width(columns, is_static=True)
        builder.define(PANEL=panel)
        builder.pass_in(K=k, PANELS=w.shape[1], PANELS_EACH=panels_each)
        return [*copies, builder.launch(workers)]


def _are_not_finite(rows: Array) -> Array:
    """Marks the rows with a weight that is not finite. They are never skipped, since zero times it must give NaN.

    A row whose sum merely overflows is marked too, which only costs reading it.
    """
    with np.errstate(all="ignore"):
        return np.asarray(~np.isfinite(rows.sum(1)))
