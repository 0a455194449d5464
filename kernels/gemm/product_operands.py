"""Passes a product's operands to the GPU family's templates, and packs its weights for them."""

import math
from dataclasses import dataclass

import numpy as np

from netconv.ir.sizes.size import found_equal
from netconv.ir.types import FLOAT16, FLOAT32, Array
from netconv.kernels.core.formula import Output, literal
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, MatMul
from netconv.kernels.core.sliding import describe_window
from netconv.kernels.core.target import HALF_MULTIPLY_COST, Target, round_up
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.kernels.gemm.operands import FloatOperands, PackedOperands, pass_zero
from netconv.kernels.gemm.product_form import VEC4, Product


@dataclass(frozen=True)
class HalfOperands(FloatOperands):
    """Operands that are multiplied in half. Short runs along K are summed in half too, and their sums in float32."""

    @property
    def multiply_cost(self) -> float:
        return HALF_MULTIPLY_COST

    def builder(self, template: str) -> LaunchBuilder:
        builder = LaunchBuilder(template, self.target)
        builder.multiply_in_half()
        return builder


@dataclass(frozen=True)
class WidenedOperands(FloatOperands):
    """Integers that are multiplied as floats. Runs along K are summed as floats too, and their sums as integers."""

    zero: View

    @property
    def multiply_cost(self) -> float:
        return 1.2  # each input is converted too

    def builder(self, template: str) -> LaunchBuilder:
        builder = LaunchBuilder(template, self.target)
        builder.sum_integers()
        pass_zero(builder, self.zero)
        builder.define(RUN_VEC4S=64)  # 256 products of two 9-bit values stay below 2 ** 24, and so are exact
        return builder


def half_refusal(problem: Conv | MatMul) -> str | None:
    x, w = (problem.x, problem.w) if isinstance(problem, Conv) else (problem.a, problem.b)
    return (
        None if {x.dtype, w.dtype} == {FLOAT16} and w.is_constant else "it takes half inputs and constant half weights"
    )


def pass_inputs(builder: LaunchBuilder, product: Product) -> tuple[View, list[Launch]]:
    """Passes a. Returns b in the form that the kernel multiplies, and the launches that must come first."""
    axes = ["outer", "inner", *("ndhw" if product.windowed else ["row"]), "k"]
    operands = product.operands
    if product.windowed:
        describe_window(builder, product.windowed)
    if not isinstance(operands, PackedOperands):
        builder.tensor("a", product.a, axes)
        return _as_operand(builder, product), []
    copies = operands.inputs(builder, "a", product.a, axes)
    by_column = product.b.distinct(axes=(0, 1)).at(0, 0).move(-1, 1)
    groups, columns = by_column.shape[:2]
    builder.pass_in(TOTALS_EACH=round_up(columns, VEC4) if groups > 1 else 0)
    b = operands.weights(builder, by_column, VEC4).move(1, -1)
    return b.broadcast((*product.b.shape[:2], *b.shape[1:])), copies


def _as_operand(builder: LaunchBuilder, product: Product) -> View:
    if type(product.operands) is FloatOperands:
        return product.b
    w = product.b.distinct(axes=(0, 1))
    if isinstance(product.operands, WidenedOperands):
        return w.derive("float32", w.shape, lambda values: values).broadcast(product.b.shape)
    # Small weights would make products that half cannot hold. So they are scaled up, exactly, and the sums down.
    builder.tensor("scale", w.derive("scale", (), _scale, FLOAT32), "")
    scaled = w.derive("scaled", w.shape, lambda values: values / _scale(values), FLOAT16)
    return scaled.broadcast(product.b.shape)


def _scale(weights: Array) -> Array:
    """The power of two, at most 1, that brings the largest weight close to 1."""
    _, exponent = math.frexp(np.abs(weights).max(initial=0))
    return np.array(2.0 ** min(exponent, 0), FLOAT32)


def in_whole_vec4s(b: View, target: Target) -> tuple[View, list[Launch]]:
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
    copies = []
    if b.is_constant:
        matrix = weights.derive("vec4", shape, pad, b.dtype)
    elif padded == weights.shape and found_equal(b.strides[-1], 1) and (in_place := weights.try_reshape(shape)):
        matrix = in_place
    else:
        whole = View.empty(padded)
        if padded != weights.shape:
            copies.append(Output(whole).of(literal(0)))
        copies.append(Output(whole.slice(-2, 0, k).slice(-1, 0, columns)).of(weights))
        matrix = whole.reshape(shape)
    return matrix.broadcast((*b.shape[:2], *shape[2:])), [elementwise(copy, target) for copy in copies]
