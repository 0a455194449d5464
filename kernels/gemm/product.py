"""What the GPU family's convolutions, matrix products and weight gradients share. All are run as batches of products.

The last number of a tile is the split-K factor. Split-K gives a small output enough work-items. A second launch then
adds the partial sums in a fixed order, and applies the epilogue.
"""

from abc import abstractmethod
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

from netconv.ir.sizes.size import found_equal, varies
from netconv.ir.types import FLOAT32, INT32
from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv, IntegerMatMul, MatMul, WeightGradient
from netconv.kernels.core.sliding import float_refusal, half_arithmetic_refusal, packing_refusal, vector_refusal
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.kernels.gemm.operands import FloatOperands, operands_of
from netconv.kernels.gemm.product_form import VEC4, Product, ProductProblem, ProductSize
from netconv.kernels.gemm.product_operands import (
    HalfOperands,
    WidenedOperands,
    half_refusal,
    in_whole_vec4s,
    pass_inputs,
)
from netconv.kernels.reduce.partial_sums import added_up, adding_cycles

K_TILE_VEC4S = 4  # each split of K is a multiple of this
_SPLIT_K = tuple(2**power for power in range(10))
_FEWEST_VEC4S = 8  # in each split of K


class ProductVariant(Variant[ProductProblem]):
    family = "gpu"
    widens = False

    @abstractmethod
    def shapes(self, target: Target) -> list[Tile]:
        """Lists the rows and columns of each tile that the device can run."""

    @abstractmethod
    def effort(self, size: ProductSize, shape: Tile, target: Target) -> tuple[int, float, float]:
        """Estimates the work-items of one split of K, and their instructions and waits for memory in each vec4 of K."""

    @abstractmethod
    def launch(
        self, builder: LaunchBuilder, size: ProductSize, shape: Tile, split_k: int, **context: Any
    ) -> Launch: ...

    @property
    def sums_in_runs(self) -> bool:
        """Whether the type in which it multiplies can hold only short sums."""
        return self.multiplies_half or self.widens

    def widened(self) -> Self:
        """Returns the variant that multiplies quantized operands as floats, for GPUs without dot products."""
        twin = copy(self)
        twin.name = f"{self.name}_widened"
        twin.widens = True
        return twin.for_integers()

    def refusal(self, problem: ProductProblem, target: Target) -> str | None:
        if not self.shapes(target):
            return "the device's work-groups or local memory are too small"
        if isinstance(problem, WeightGradient):
            return float_refusal(problem.x, problem.output)
        x = problem.x if isinstance(problem, Conv) else problem.a
        if self.multiplies_half and (refusal := half_arithmetic_refusal(x, target) or half_refusal(problem)):
            return refusal
        return packing_refusal(problem) if isinstance(problem, Conv) else vector_refusal(problem)

    def product(self, problem: ProductProblem, target: Target) -> Product:
        operands: FloatOperands
        if isinstance(problem, WeightGradient):
            operands = FloatOperands(target)
        elif self.multiplies_half:
            operands = HalfOperands(target)
        elif self.widens and isinstance(problem, IntegerConv | IntegerMatMul):
            operands = WidenedOperands(target, problem.zero)
        else:
            operands = operands_of(problem, target)
        return Product.of(problem, operands)

    def pack(self, b: View, target: Target) -> tuple[View, list[Launch]]:
        """Returns weights as [outer, inner, K, column], and the launches that this takes."""
        return in_whole_vec4s(b, target)

    def costs(self, problem: ProductProblem, target: Target) -> Mapping[Tile, float]:
        product = self.product(problem, target)
        size = product.size
        if target.sizes_vary:
            size = size.coarse(every_extent=not _packs(problem))
        results = size.products * size.rows * size.columns
        costs: dict[Tile, float] = {}
        for shape in self.shapes(target):
            items, instructions, waits = self.effort(size, shape, target)
            for split_k in _SPLIT_K:
                if split_k > 1 and (size.k_vec4s < split_k * _FEWEST_VEC4S or items * split_k > 8 * target.busy_items):
                    break
                steps = _vec4s_each(size, split_k) + 1  # the store costs about one more
                moved = size.operand_bytes + 4 * results * split_k
                cost = target.gpu_cycles(items * split_k, steps * instructions, steps * waits, moved)
                costs[(*shape, split_k)] = cost + (adding_cycles(results, split_k, target) if split_k > 1 else 0)
        return costs

    def launches(self, problem: ProductProblem, target: Target, tile: Tile) -> list[Launch]:
        product = self.product(problem, target)
        size = product.size
        vec4s_each = _vec4s_each(size, tile[-1])
        split_k = tile[-1] if varies(size.k_vec4s) else max(1, ceil_div(size.k_vec4s, vec4s_each))
        rows = product.output.shape[-2]
        if split_k > 1 or not found_equal(product.computed_shape[-2], rows):
            sum_type = INT32 if isinstance(problem, IntegerConv | IntegerMatMul) else FLOAT32
            output = Output(View.empty((split_k, *product.computed_shape), sum_type))
            adding = added_up(output.view.slice(-2, 0, rows), product.output, target)
        else:
            output = product.output.map(lambda view: view.unsqueeze(0))
            adding = []
        builder = product.operands.builder(self.templates[0])
        b, before = pass_inputs(builder, product)
        before += (elementwise(each, target) for each in product.copies)
        packed = _packs(problem)
        if packed:
            b, packing = self.pack(b, target)
            before += packing
        else:
            builder.pass_in(K_LENGTH=product.k_length)
        builder.tensor("b", b, ["outer", "inner", "k", "column"])
        builder.output(output)
        is_static = packed or not target.sizes_vary
        is_windowed = product.windowed is not None
        row_axes = range(3, output.view.rank - 1)
        builder.width(size.columns, is_static=is_static)
        builder.width(product.tap_lanes, is_static=is_static and not varies(product.tap_lanes), prefix="INPUT_")
        builder.define_if(is_windowed, TAP_VEC4S=ceil_div(product.tap_lanes, VEC4))
        builder.pass_each("EXTENT_", row_axes, output.shape[3:-1])
        builder.pass_in(ROWS=size.rows, INNER=output.shape[2], PRODUCTS=size.products)
        builder.pass_in(K_VEC4S=size.k_vec4s, VEC4S_EACH=vec4s_each, SPLIT_K=split_k)
        context = {"windowed": is_windowed, "transposed": product.is_transposed, "packed": packed, "row_axes": row_axes}
        return [*before, self.launch(builder, size, tile[:-1], split_k, in_runs=self.sums_in_runs, **context), *adding]


def block_items(size: ProductSize, block: Tile, group: int, target: Target) -> int:
    """Estimates the work-items where a work-group of `group` computes each block of rows and columns.

    Groups come in waves, and the last one counts in full, since it leaves some compute units idle.
    """
    groups = size.products * ceil_div(size.rows, block[0]) * ceil_div(size.columns, block[1])
    return round_up(groups, target.cores) * group


def launch_by_blocks(
    builder: LaunchBuilder, size: ProductSize, block: Tile, group: int, split_k: int, **context: Any
) -> Launch:
    """Makes a launch in which a work-group of `group` work-items computes each block of rows and columns."""
    across = ceil_div(size.columns, block[1])
    builder.pass_in(BLOCKS_ACROSS=across)
    items = ceil_div(size.rows, block[0]) * across * group
    return builder.launch(items, 1, size.products * split_k, group=(group, 1, 1), **context)


def _packs(problem: ProductProblem) -> bool:
    return isinstance(problem, Conv) or (isinstance(problem, MatMul) and problem.b.is_constant)


def _vec4s_each(size: ProductSize, split_k: int) -> int:
    return round_up(ceil_div(size.k_vec4s, split_k), K_TILE_VEC4S)
