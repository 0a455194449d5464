"""Winograd's convolution for GPUs: a transform, a batch of matrix products, and a transform.

A tile is the outputs along one side of a patch, then the products' tile.
"""

from collections.abc import Mapping

from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, MatMul
from netconv.kernels.core.target import Target, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.core.winograd import Patches, winograd_refusal
from netconv.kernels.gemm.product import ProductVariant
from netconv.kernels.gemm.product_form import VEC4
from netconv.kernels.gemm.product_local import LocalGemm
from netconv.kernels.gemm.product_registers import RegisterGemm
from netconv.kernels.gemm.weight_packing import winograd_weights

_INSTRUCTIONS = 16  # for each position that a transform moves


class GemmWinogradConv(Variant[Conv]):
    name = "conv_winograd_gemm"
    templates = ("winograd_weights", "winograd_input", "product_local", "product_registers", "winograd_output")
    solves = Conv
    family = "gpu"
    fails_on_outliers = True

    def refusal(self, problem: Conv, target: Target) -> str | None:
        if refusal := winograd_refusal(problem, target):
            return refusal
        if problem.groups > 1:
            return "it takes no groups"
        return None if _fitting(problem, target) else "its transformed image would not fit in one buffer"

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        costs: dict[Tile, float] = {}
        for patches in _fitting(problem, target):
            transforms = 0.0
            for image in (problem.x, problem.output.view):
                items = patches.count * image.shape[-1]
                moved = image.size * image.dtype.itemsize + 4 * items * patches.positions
                transforms += target.gpu_cycles(items, _INSTRUCTIONS * patches.positions, 2, moved)
            for tile, cycles in _gemm(target).costs(_products(patches, target)[0], target).items():
                costs[(patches.outputs, *tile)] = transforms + cycles
        return costs

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        patches = Patches(problem, tile[0])
        products, packing = _products(patches, target)
        before, after = (LaunchBuilder(template, target, lanes=1) for template in ("winograd_input", "winograd_output"))
        before.tensor("x", problem.x, "ndhwc")
        before.tensor("inputs", products.a.at(0, 0), ["position", "patch"], written=True)
        before.report_mixing()
        after.tensor("sums", products.output.view.at(0, 0), ["position", "patch"])
        after.output(problem.output)
        transforms = []
        for builder, channels in ((before, problem.x.shape[-1]), (after, problem.output.shape[-1])):
            patches.describe(builder)
            builder.pass_in(CHANNELS=channels)
            transforms.append(builder.launch(channels, patches.count))
        return [*packing, transforms[0], *_gemm(target).launches(products, target, tile[1:]), transforms[1]]


def _gemm(target: Target) -> ProductVariant:
    return LocalGemm() if target.prefers_local_memory and LocalGemm().shapes(target) else RegisterGemm()


def _fitting(problem: Conv, target: Target) -> list[Patches]:
    channels = round_up(max(problem.x.shape[-1], problem.output.shape[-1]), VEC4)
    return [
        patches
        for patches in Patches.choices(problem, target)
        if 4 * patches.positions * patches.count * channels <= target.largest_buffer
    ]


def _products(patches: Patches, target: Target) -> tuple[MatMul, list[Launch]]:
    """Returns the batch of products, and the launches that transform its weights.

    Each position of a patch has one product: [patch, input channel] by [input channel, output channel].
    """

    def scratch(channels: int) -> View:
        return View.empty((1, patches.positions, patches.count, round_up(channels, VEC4))).slice(-1, 0, channels)

    outputs, inputs = patches.problem.w.shape[0], patches.problem.w.shape[-1]
    weights, packing = winograd_weights(patches, outputs, target)
    return MatMul(Output(scratch(outputs)), scratch(inputs), weights.at(0, 0)), packing
