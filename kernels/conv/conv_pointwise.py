"""A 1x1 convolution, run as a matrix product."""

from collections.abc import Mapping

from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Conv, IntegerConv, IntegerMatMul, MatMul
from netconv.kernels.core.sliding import is_pointwise, packing_refusal
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.gemm.gemm_tiled import TiledGemm


class PointwiseConv(Variant[Conv]):
    name = "conv_pointwise"
    templates = ("gemm_tiled",)
    solves = Conv
    family = "cpu"

    def refusal(self, problem: Conv, target: Target) -> str | None:
        if problem.groups > 1 or not is_pointwise(problem):
            return "it takes 1x1 filters at stride 1, without padding or groups"
        return packing_refusal(problem)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        products = _products(problem)
        return {tile: cost * len(products) for tile, cost in TiledGemm().costs(products[0], target).items()}

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        return [launch for product in _products(problem) for launch in TiledGemm().launches(product, target, tile)]


def _products(problem: Conv) -> list[MatMul]:
    w = problem.w.reshape((problem.w.shape[0], problem.w.shape[-1]))
    if isinstance(problem, IntegerConv):
        return [*IntegerMatMul.batched(problem.output, problem.x, w.permute((1, 0)), zero=problem.zero)]
    return MatMul.batched(problem.output, problem.x, w.permute((1, 0)))
