"""Matrix products."""

from typing import Any

from netconv.analysis.bound import Step
from netconv.ir.types import FLOAT32
from netconv.kernels.core.formula import RESULT, Expression, Output, literal, plus, times
from netconv.kernels.core.problems import IntegerMatMul, MatMul, ScaledMatMul
from netconv.kernels.core.target import ceil_div
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.density import density_of
from netconv.runtime.compiler.lowering.integer_sums import IntegerOperands, with_one_rescaling
from netconv.runtime.compiler.lowering.quantized import QuantizedValues


def multiply(builder: Builder, output: Output, a: View, b: View, kind: type[MatMul] = MatMul, **rest: Any) -> None:
    """a times b, with NumPy's rules for vectors and batches."""
    if b.rank == 1:
        b, output = b.unsqueeze(1), output.map(lambda view: view.unsqueeze(view.rank))
    if a.rank == 1:
        a, output = a.unsqueeze(0), output.map(lambda view: view.unsqueeze(view.rank - 1))
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"{list(a.shape)} cannot be multiplied by {list(b.shape)}")
    builder.emit(*kind.batched(output, a, b, **rest))


def multiply_integers(builder: Builder, output: Output, given: IntegerOperands) -> None:
    multiply(builder, with_one_rescaling(output), given.x, given.w, IntegerMatMul, zero=given.zero)


def _product(builder: Builder, step: Step, output: Output) -> None:
    """Quantized weights stay so, if they are one matrix."""

    def factor(position: int) -> View:
        view = builder.view(step.inputs[position])
        return view.move(-1, -2) if step.attrs.get(("transA", "transB")[position]) and view.rank > 1 else view

    a, b = (builder.quantized(tensor) for tensor in step.inputs[:2])
    a = a.transposed() if a and step.attrs.get("transA") and a.values.rank == 2 else a
    b = None if not b or b.values.rank != 2 else b.transposed() if step.attrs.get("transB") else b
    if integers := IntegerOperands.of(a, b, 1, may_wrap=False):
        multiply_integers(builder, output.of(integers.scaled()), integers)
    elif b and output.suits_vectors and (parts := _scaled_parts(b)):
        multiply(builder, output, factor(0), b.values, ScaledMatMul, **parts)
    else:
        multiply(builder, output, factor(0), factor(1), density=density_of(step.inputs[0]))


def _scaled_parts(b: QuantizedValues) -> dict[str, Any] | None:
    """The fields of a ScaledMatMul, if the weights fill whole words with one scale each."""
    (k, columns), scaling = b.values.shape, b.scaling
    is_by_column = scaling.axis == 0 if scaling.block else b.varies_only_along(1)
    part = scaling.block or k
    if not (b.is_constant and b.values.size and is_by_column and scaling.bits in (4, 8)):
        return None
    if any(extent * scaling.bits % 32 for extent in (k, part)):
        return None
    shape = ceil_div(k, part), columns
    scales = (
        scaling.scale
        if scaling.scale.dtype == FLOAT32
        else scaling.scale.derive("float32", scaling.scale.shape, lambda v: v)
    )
    return {"scales": scales.broadcast(shape), "zeros": scaling.zero.broadcast(shape), "part": part}


def _matmul(builder: Builder, step: Step) -> None:
    _product(builder, step, builder.output(step.result))


def _gemm(builder: Builder, step: Step) -> None:
    def scaled(value: Expression, factor: float) -> Expression:
        return value if factor == 1 else times(value, literal(factor))

    value = scaled(RESULT, step.attrs["alpha"])
    if step.input(2) and step.attrs["beta"]:
        value = plus(value, scaled(builder.operand(step.input(2)), step.attrs["beta"]), dtype=step.result.dtype)
    _product(builder, step, builder.output(step.result).of(value))


LOWERINGS: dict[str, Lowering] = {"Gemm": _gemm, "MatMul": _matmul}
