"""The fallback matrix product, which takes any shape and element type."""

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import MatMul
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.gemm.operands import describe_plain_sums


class PlainGemm(Variant[MatMul]):
    name = "gemm_plain"
    templates = ("gemm_plain",)
    solves = MatMul
    takes_float64 = True
    is_fallback = True

    def launches(self, problem: MatMul, target: Target, tile: Tile) -> list[Launch]:
        outer, inner, rows, columns = problem.output.shape
        builder = LaunchBuilder("gemm_plain", target, lanes=1)
        describe_plain_sums(builder, problem, problem.a.dtype)
        builder.tensor("a", problem.a, ["outer", "inner", "row", "k"])
        builder.tensor("b", problem.b, ["outer", "inner", "k", "column"])
        builder.output(problem.output)
        builder.pass_in(ROWS=rows, COLUMNS=columns, K=problem.a.shape[-1], INNER=inner, BATCHES=outer * inner)
        return [builder.launch(columns, rows, outer * inner)]
