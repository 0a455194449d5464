"""Det, by Gaussian elimination. Each step takes out the row with the largest first element."""

from netconv.analysis.bound import Step
from netconv.base.errors import UnsupportedError
from netconv.ir.types import INT32
from netconv.kernels.core.formula import Expression, literal, term
from netconv.kernels.core.view import ShapeError
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.indexing import positions, take
from netconv.runtime.compiler.lowering.operators.sorting import best_positions

LARGEST_MATRIX = 512  # each row takes four launches


def _determinant(builder: Builder, step: Step) -> None:
    x = builder.widen(builder.view(step.inputs[0]))
    if x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"{list(x.shape)} holds no square matrices")
    if x.shape[-1] > LARGEST_MATRIX:
        raise step.operation.error(f"matrices of over {LARGEST_MATRIX} rows are not supported.", UnsupportedError)
    product: Expression = literal(1)
    for rest in reversed(range(x.shape[-1])):
        column, others = x.slice(-1, 0, 1), x.slice(-1, 1, rest)
        best = best_positions(builder, builder.scratch(term("fabs({0})", column), column.shape), -2, 1, largest=True)
        pivot = take(column, -2, best)
        product = builder.scratch(term("{0} * ({2} ? -{1} : {1})", product, pivot, best), best.shape)
        row = term("{0} + 1 == {1} ? 0 : {0} + 1", positions(rest, -2, 2), best, dtype=INT32)
        factor = term("{1} == REAL(0.0) ? REAL(0.0) : {0} / {1}", take(column, -2, row), pivot)
        reduced = term("{0} - {1} * {2}", take(others, -2, row), factor, take(others, -2, best))
        x = builder.scratch(reduced, (*x.shape[:-2], rest, rest))
    builder.copy(product, builder.output(step.result).view.unsqueeze(len(step.result.shape), 2))


LOWERINGS: dict[str, Lowering] = {"Det": _determinant}
