"""Non-maximum suppression. A CPU tests a box against a vector of kept ones, and a GPU tests a team's boxes at once."""

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Suppress
from netconv.kernels.core.target import LARGEST_GROUP, Target, power_of_two_below
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View


class SuppressKernel(Variant[Suppress]):
    name = "suppress"
    solves = Suppress

    def launches(self, problem: Suppress, target: Target, tile: Tile) -> list[Launch]:
        (images, classes, room), teams = problem.output.shape, target.family == "gpu"
        call, team = LaunchBuilder("suppress", target, 1 if teams else None), power_of_two_below(target.largest_group)
        call.tensor("boxes", problem.boxes)
        call.tensor("order", problem.order, ())
        call.tensor("limit", problem.limit)
        call.tensor("kept", View.empty((images * classes * 4 * room,)), (), written=True, shifted=True)
        call.tensor("y", problem.output.view, (), written=True)
        call.fix(TEAM=team, LARGEST_GROUP=LARGEST_GROUP)
        call.give(ROWS=images * classes, CLASSES=classes, BOXES=problem.order.shape[-1], ROOM=room)
        group = (team, 1) if teams else None
        return [call.launch(team, images * classes, group=group, teams=teams, is_centred=problem.is_centred)]
