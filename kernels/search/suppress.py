"""Non-maximum suppression. A CPU tests a box against a vector of kept ones, and a GPU tests many boxes at once."""

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Suppress
from netconv.kernels.core.target import LARGEST_GROUP, Target, power_of_two_below
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View


class SuppressKernel(Variant[Suppress]):
    name = "suppress"
    templates = ("suppress",)
    solves = Suppress

    def launches(self, problem: Suppress, target: Target, tile: Tile) -> list[Launch]:
        images, classes, capacity = problem.output.shape
        cooperative = target.family == "gpu"
        builder = LaunchBuilder("suppress", target, 1 if cooperative else None)
        group_size = power_of_two_below(target.largest_group)
        builder.tensor("boxes", problem.boxes)
        builder.tensor("order", problem.order, ())
        builder.tensor("limit", problem.limit)
        builder.tensor("kept", View.empty((images * classes * 4 * capacity,)), (), written=True, shifted=True)
        builder.tensor("y", problem.output.view, (), written=True)
        builder.define(GROUP_SIZE=group_size, LARGEST_GROUP=LARGEST_GROUP)
        builder.pass_in(ROWS=images * classes, CLASSES=classes, BOXES=problem.order.shape[-1], CAPACITY=capacity)
        group = (group_size, 1) if cooperative else None
        return [
            builder.launch(
                group_size, images * classes, group=group, cooperative=cooperative, is_centred=problem.is_centred
            )
        ]
