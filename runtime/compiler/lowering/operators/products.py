"""Matrix products."""

from typing import Any

from netconv.analysis.bound import Step
from netconv.kernels.core.formula import RESULT, Expression, Output, literal, plus, times
from netconv.kernels.core.problems import IntegerMatMul, MatMul, ScaledMatMul
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.density import density_of
from netconv.runtime.compiler.lowering.fallback import has_quantized_operand, operand_obstacle
from netconv.runtime.compiler.lowering.integer_sums import IntegerOperands, integer_obstacle, with_one_rescaling
from netconv.runtime.compiler.lowering.quantized import QuantizedValues


def multiply(builder: Builder, output: Output, a: View, b: View, kind: type[MatMul] = MatMul, **rest: Any) -> None:
    """Emits the product of a and b, with NumPy's rules for vectors and batches."""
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
    """Emits a Gemm's or MatMul's product. Quantized weights stay quantized if they are one matrix."""

    def factor(position: int) -> View:
        view = builder.view(step.inputs[position])
        return view.move(-1, -2) if step.attrs.get(("transA", "transB")[position]) and view.rank > 1 else view

    a, b = (builder.quantized(tensor) for tensor in step.inputs[:2])
    if a and step.attrs.get("transA") and a.values.rank == 2:
        a = a.transposed()
    if b is None:
        obstacle = operand_obstacle(builder, step, 1)
    elif b.values.rank != 2:
        obstacle = "its second factor is not a single matrix"
    else:
        b = b.transposed() if step.attrs.get("transB") else b
        against_integers = integer_obstacle(a, b, 1, may_wrap=False) if a else operand_obstacle(builder, step, 0)
        if a and against_integers is None:
            integers = IntegerOperands.of(a, b)
            multiply_integers(builder, output.of(integers.scaled()), integers)
            return
        against_narrow_weights = _narrow_weights_obstacle(b, output)
        if against_narrow_weights is None:
            scales, zeros, part = b.in_parts()
            multiply(builder, output, factor(0), b.values, ScaledMatMul, scales=scales, zeros=zeros, part=part)
            return
        obstacle = ", and ".join(dict.fromkeys(filter(None, [against_integers, against_narrow_weights])))
    if obstacle and has_quantized_operand(step):
        builder.fall_back(obstacle)
    multiply(builder, output, factor(0), factor(1), density=density_of(step.inputs[0]))


def _narrow_weights_obstacle(b: QuantizedValues, output: Output) -> str | None:
    """Returns why no kernel can dequantize these weights as it multiplies floats by them, or None if one can."""
    if obstacle := b.narrow_obstacle():
        return obstacle
    per_lane = 32 // b.scaling.bits
    if any(extent % per_lane for extent in (b.values.shape[0], b.scaling.block)):
        return f"its number of inputs, or its block size, is not a multiple of {per_lane}"
    return None if output.suits_vectors else "its epilogue cannot be applied to vectors"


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
