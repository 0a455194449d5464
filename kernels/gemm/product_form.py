"""Convolutions, matrix products and weight gradients in the one form that the GPU family's templates take."""

import math
from dataclasses import dataclass, replace
from typing import Self

from netconv.ir.sizes.size import found_equal
from netconv.kernels.core.formula import Output
from netconv.kernels.core.problems import Conv, MatMul, WeightGradient
from netconv.kernels.core.sliding import is_pointwise
from netconv.kernels.core.target import ceil_div, round_up
from netconv.kernels.core.view import View, merge_axes
from netconv.kernels.gemm.operands import FloatOperands

VEC4 = 4
_COARSE_EXTENTS = ((1, 1), (48, 32), (768, 192), (12288, 3072), (math.inf, 49152))  # a limit, and the nominal extent

ProductProblem = Conv | MatMul | WeightGradient


@dataclass(frozen=True)
class ProductSize:
    """The extents of `products` products of [rows, K] by [K, columns]. K is counted in vec4s."""

    products: int
    rows: int
    k_vec4s: int
    columns: int
    operand_bytes: int
    multiply_cost: float  # the instructions of one lane's multiply-add

    def coarse(self, every_extent: bool) -> Self:
        """Rounds the size to a nominal one, so that many input sizes choose the same tile and share its program."""

        def step(extent: int) -> int:
            return next(nominal for most, nominal in _COARSE_EXTENTS if extent <= most)

        rows = step(self.rows)
        k_vec4s, columns = (step(self.k_vec4s), step(self.columns)) if every_extent else (self.k_vec4s, self.columns)
        operand_bytes = 4 * self.products * VEC4 * k_vec4s * (rows + columns)
        return replace(self, rows=rows, k_vec4s=k_vec4s, columns=columns, operand_bytes=operand_bytes)


@dataclass(frozen=True)
class Product:
    """A batch of products. Vectors run along the last axis of a, which is K unless a `is_transposed`."""

    output: Output  # [outer, inner, row axes..., column]
    a: View  # [outer, inner, row, k]; under a window, [1, group, batch, depth, height, width, channel]
    b: View  # [outer, inner, taps..., k, column]
    operands: FloatOperands
    windowed: Conv | None = None
    # K then runs along the rows or pixels of a, and the output's rows along its taps and channels.
    is_transposed: bool = False
    copies: tuple[Output, ...] = ()  # which must come first

    @classmethod
    def of(cls, problem: ProductProblem, operands: FloatOperands) -> Self:
        if isinstance(problem, MatMul):
            return cls(problem.output, problem.a, problem.b, operands)

        def by_group(view: View) -> View:
            return view.split(-1, problem.groups, view.shape[-1] // problem.groups).move(-2, 0).unsqueeze(0)

        is_gradient = isinstance(problem, WeightGradient)
        copies: tuple[Output, ...] = ()
        if isinstance(problem, WeightGradient):
            conv = problem.forward
            dy, shape = problem.dy, (problem.pixels, problem.dy.shape[-1])
            if not dy.try_reshape(shape):
                dy = View.empty(dy.shape)
                copies = (Output(dy).of(problem.dy),)
            b = by_group(dy.reshape(shape))
        else:
            conv = problem
            b = by_group(problem.w.move(0, -1))
        # A gradient's channels keep an axis of their own, since they may be padded.
        views = merge_axes([by_group(view) for view in problem.output.views], 2, 5 if is_gradient else 6)
        a = by_group(problem.x)
        matrix = is_pointwise(conv) and a.try_reshape((1, problem.groups, problem.pixels, a.shape[-1]))
        output = problem.output.with_views(views)
        return cls(output, matrix or a, b, operands, None if matrix else conv, is_gradient, copies)

    def along_memory(self) -> Self:
        """Transposes a matrix product's a, if its vectors are then contiguous."""
        *_, row_stride, k_stride = self.a.strides
        if found_equal(row_stride, 1) and not found_equal(k_stride, 1) and type(self.operands) is FloatOperands:
            return replace(self, a=self.a.move(-1, -2), is_transposed=True)
        return self

    @property
    def tap_lanes(self) -> int:
        """The lanes along the last axis of a."""
        return self.operands.packed_length(self.a.shape[-1])

    @property
    def computed_shape(self) -> tuple[int, ...]:
        """The output's shape. Where rows are taps and channels, each tap has whole vec4s of them."""
        *outer, rows, columns = self.output.shape
        return (*outer, round_up(rows, VEC4) if self.is_transposed and self.windowed else rows, columns)

    @property
    def k_length(self) -> int:
        """The lanes along K in one tap of b."""
        return self.operands.packed_length(self.b.shape[-2])

    @property
    def size(self) -> ProductSize:
        outer, inner, *rows, columns = self.computed_shape
        k_vec4s = math.prod(self.b.shape[2:-2]) * ceil_div(self.k_length, VEC4)
        operand_bytes = sum(view.distinct().size * view.dtype.itemsize for view in (self.a, self.b))
        return ProductSize(outer * inner, math.prod(rows), k_vec4s, columns, operand_bytes, self.operands.multiply_cost)
