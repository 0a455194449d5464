"""What the GPU family's convolutions and matrix products share. Both are run as batches of products.

The last number of a tile is the split-K factor. Split-K gives a small output enough work-items. A second launch then
adds the partial sums in a fixed order, and applies the epilogue.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from netconv.ir.sizes.size import varies
from netconv.ir.types import FLOAT32, INT32, Array
from netconv.kernels.core.formula import Output, literal
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, MatMul, Reduce
from netconv.kernels.core.sliding import describe_window, is_pointwise, packing_refusal, vector_refusal
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View, merge_axes
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.kernels.gemm.operands import FloatOperands, PackedOperands, operands_of
from netconv.kernels.reduce.reduce import ReduceKernel

VEC4 = 4
K_TILE_VEC4S = 4  # each split of K is a multiple of this
_SPLIT_K = (1, 2, 4, 8, 16, 32, 64)
_FEWEST_VEC4S = 8  # in each split of K
_COARSE_EXTENTS = ((1, 1), (48, 32), (768, 192), (12288, 3072), (math.inf, 49152))  # a limit, and the nominal extent


@dataclass(frozen=True)
class ProductSize:
    """The extents of `products` products of [rows, K] by [K, columns]. K is counted in vec4s."""

    products: int
    rows: int
    k_vec4s: int
    columns: int
    operand_bytes: int


@dataclass(frozen=True)
class Product:
    """A convolution or matrix product, in the one form that the GPU's templates take."""

    output: Output  # [outer, inner, row axes..., column]
    a: View  # [outer, inner, row, k]; under a window, [1, group, batch, depth, height, width, channel]
    b: View  # [outer, inner, taps..., k, column]
    operands: FloatOperands
    windowed: Conv | None = None

    @classmethod
    def of(cls, problem: Conv | MatMul, target: Target) -> Self:
        operands = operands_of(problem, target)
        if isinstance(problem, MatMul):
            return cls(problem.output, problem.a, problem.b, operands)

        def by_group(view: View) -> View:
            return view.split(-1, problem.groups, view.shape[-1] // problem.groups).move(-2, 0).unsqueeze(0)

        output = problem.output.with_views(merge_axes([by_group(view) for view in problem.output.views], 2, 6))
        a, b = by_group(problem.x), by_group(problem.w.move(0, -1))
        matrix = is_pointwise(problem) and a.try_reshape((1, problem.groups, problem.pixels, a.shape[-1]))
        return cls(output, matrix, b, operands) if matrix else cls(output, a, b, operands, problem)

    @property
    def packed_k(self) -> int:
        """The lanes along K in one tap."""
        return self.operands.packed_length(self.a.shape[-1])

    @property
    def size(self) -> ProductSize:
        outer, inner, *rows, columns = self.output.shape
        k_vec4s = math.prod(self.b.shape[2:-2]) * ceil_div(self.packed_k, VEC4)
        operand_bytes = sum(view.distinct().size * view.dtype.itemsize for view in (self.a, self.b))
        return ProductSize(outer * inner, math.prod(rows), k_vec4s, columns, operand_bytes)


class ProductVariant(Variant[Conv | MatMul]):
    family = "gpu"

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

    def refusal(self, problem: Conv | MatMul, target: Target) -> str | None:
        if not self.shapes(target):
            return "the device's work-groups or local memory are too small"
        return packing_refusal(problem) if isinstance(problem, Conv) else vector_refusal(problem)

    def costs(self, problem: Conv | MatMul, target: Target) -> Mapping[Tile, float]:
        product = Product.of(problem, target)
        size = product.size
        if target.sizes_vary:
            size = _coarse(size, every_extent=not product.b.is_constant and isinstance(problem, MatMul))
        results = size.products * size.rows * size.columns
        costs: dict[Tile, float] = {}
        for shape in self.shapes(target):
            items, instructions, waits = self.effort(size, shape, target)
            for split_k in _SPLIT_K:
                if split_k > 1 and (size.k_vec4s < split_k * _FEWEST_VEC4S or items * split_k > 4 * target.busy_items):
                    break
                steps = _vec4s_each(size, split_k) + 1  # the store costs about one more
                stored = 4 * results * split_k
                moved = size.operand_bytes + stored
                cost = target.gpu_cycles(items * split_k, steps * instructions, steps * waits, moved)
                if split_k > 1:
                    cost += target.gpu_cycles(results // VEC4, 8 * split_k, split_k / 4, stored)
                costs[(*shape, split_k)] = cost
        return costs

    def launches(self, problem: Conv | MatMul, target: Target, tile: Tile) -> list[Launch]:
        product = Product.of(problem, target)
        size = product.size
        vec4s_each = _vec4s_each(size, tile[-1])
        split_k = tile[-1] if varies(size.k_vec4s) else max(1, ceil_div(size.k_vec4s, vec4s_each))
        if split_k > 1:
            sum_type = INT32 if isinstance(product.operands, PackedOperands) else FLOAT32
            output = Output(View.empty((split_k, *product.output.shape), sum_type))
            adding = ReduceKernel().launches(Reduce(product.output, output.view.move(0, -1), "sum"), target, ())
        else:
            output = product.output.map(lambda view: view.unsqueeze(0))
            adding = []
        builder = product.operands.builder(self.templates[0])
        b, before = _pass_inputs(builder, product)
        packed = product.b.is_constant or isinstance(problem, Conv)
        if packed:
            b, packing = _packed(b, target)
            before += packing
        builder.tensor("b", b, ["outer", "inner", "k", "column"])
        builder.output(output)
        is_static = packed or not target.sizes_vary
        is_windowed = product.windowed is not None
        row_axes = range(3, output.view.rank - 1)
        builder.width(size.columns, is_static=is_static)
        builder.width(product.packed_k, is_static=is_static, prefix="INPUT_")
        builder.define_if(is_windowed, TAP_VEC4S=ceil_div(product.packed_k, VEC4))
        builder.pass_each("EXTENT_", row_axes, output.shape[3:-1])
        builder.pass_in(ROWS=size.rows, INNER=output.shape[2], PRODUCTS=size.products)
        builder.pass_in(K_VEC4S=size.k_vec4s, VEC4S_EACH=vec4s_each, SPLIT_K=split_k)
        launch = self.launch(builder, size, tile[:-1], split_k, windowed=is_windowed, packed=packed, row_axes=row_axes)
        return [*before, launch, *adding]


def _pass_inputs(builder: LaunchBuilder, product: Product) -> tuple[View, list[Launch]]:
    """Passes a. Returns b, with its lanes packed as those of a are, and the launches that must come first."""
    axes = ["outer", "inner", *("ndhw" if product.windowed else ["row"]), "k"]
    operands = product.operands
    if product.windowed:
        describe_window(builder, product.windowed)
    if not isinstance(operands, PackedOperands):
        builder.tensor("a", product.a, axes)
        return product.b, []
    copies = operands.inputs(builder, "a", product.a, axes)
    by_column = product.b.distinct(axes=(0, 1)).at(0, 0).move(-1, 1)
    groups, columns = by_column.shape[:2]
    builder.pass_in(TOTALS_EACH=round_up(columns, VEC4) if groups > 1 else 0)
    b = operands.weights(builder, by_column, VEC4).move(1, -1)
    return b.broadcast((*product.b.shape[:2], *b.shape[1:])), copies


def _vec4s_each(size: ProductSize, split_k: int) -> int:
    return round_up(ceil_div(size.k_vec4s, split_k), K_TILE_VEC4S)


def _coarse(size: ProductSize, every_extent: bool) -> ProductSize:
    """Rounds a size to a nominal one, so that many input sizes choose the same tile and share its program."""

    def step(extent: int) -> int:
        return next(nominal for most, nominal in _COARSE_EXTENTS if extent <= most)

    rows = step(size.rows)
    k_vec4s, columns = (step(size.k_vec4s), step(size.columns)) if every_extent else (size.k_vec4s, size.columns)
    return ProductSize(size.products, rows, k_vec4s, columns, 4 * size.products * VEC4 * k_vec4s * (rows + columns))


def _packed(b: View, target: Target) -> tuple[View, list[Launch]]:
    """Returns b as [outer, inner, K, column], and the launches that this takes.

    Each tap's channels, and the columns, are padded to whole vec4s.
    """
    weights = b.distinct(axes=(0, 1))
    *leading, k, columns = weights.shape
    padded = (*leading, round_up(k, VEC4), round_up(columns, VEC4))

    def pad(values: Array) -> Array:
        wide = np.zeros(padded, values.dtype)
        wide[..., :k, :columns] = values
        return wide

    shape = (*padded[:2], math.prod(padded[2:-1]), padded[-1])
    if b.is_constant:
        return weights.derive("vec4", shape, pad, b.dtype).broadcast((*b.shape[:2], *shape[2:])), []
    whole = View.empty(padded)
    copies = []
    if padded != weights.shape:
        copies.append(Output(whole).of(literal(0)))
    copies.append(Output(whole.slice(-2, 0, k).slice(-1, 0, columns)).of(weights))
    return whole.reshape(shape).broadcast((*b.shape[:2], *shape[2:])), [elementwise(copy, target) for copy in copies]
