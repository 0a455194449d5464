"""Matrix products."""

from netconv.kernels.core.formula import RESULT, Expression, Output, literal, term
from netconv.kernels.core.problems import MatMul
from netconv.kernels.core.view import ShapeError, View
from netconv.model.bound import Step
from netconv.runtime.lowering.builder import Builder, Lowering


def multiply(builder: Builder, output: Output, a: View, b: View) -> None:
    """a times b, with NumPy's rules for vectors and batches."""
    if b.rank == 1:
        b, output = b.unsqueeze(1), output.map(lambda view: view.unsqueeze(view.rank))
    if a.rank == 1:
        a, output = a.unsqueeze(0), output.map(lambda view: view.unsqueeze(view.rank - 1))
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"{list(a.shape)} cannot be multiplied by {list(b.shape)}")
    builder.emit(*MatMul.batched(output, a, b))


def _matmul(builder: Builder, step: Step) -> None:
    multiply(builder, builder.output(step.result), builder.view(step.inputs[0]), builder.view(step.inputs[1]))


def _gemm(builder: Builder, step: Step) -> None:
    a, b = (
        view.move(-1, -2) if step.attrs[transposed] and view.rank > 1 else view
        for view, transposed in zip(map(builder.view, step.inputs), ("transA", "transB"), strict=False)
    )

    def scaled(value: Expression, factor: float) -> Expression:
        return value if factor == 1 else term("{0} * {1}", value, literal(factor))

    value = scaled(RESULT, step.attrs["alpha"])
    if step.input(2) and step.attrs["beta"]:
        value = term("{0} + {1}", value, scaled(builder.operand(step.input(2)), step.attrs["beta"]), dtype=a.dtype)
    multiply(builder, builder.output(step.result).of(value), a, b)


LOWERINGS: dict[str, Lowering] = {"Gemm": _gemm, "MatMul": _matmul}
