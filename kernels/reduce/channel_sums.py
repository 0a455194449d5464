"""BatchNormalization's statistics, and the sums of its gradient, each in one pass over the data."""

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import ChannelSums
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.reduce.partial_sums import added_up, parts_for

_LEAST_ROWS = 32


class ChannelSumsKernel(Variant[ChannelSums]):
    name = "channel_sums"
    templates = ("channel_sums", "reduce", "reduce_teams")
    solves = ChannelSums

    def launches(self, problem: ChannelSums, target: Target, tile: Tile) -> list[Launch]:
        rows, channels = problem.a.shape
        builder = LaunchBuilder("channel_sums", target)
        span = channels if target.family == "cpu" else builder.lanes
        parts = parts_for(rows, ceil_div(channels, span), _LEAST_ROWS, target)
        partial = View.empty((parts, 2, channels))
        builder.tensor("a", problem.a, ["row", "c"])
        builder.tensor("b", problem.b, ["row", "c"])
        builder.tensor("a_center", problem.a_center, ["c"])
        builder.tensor("b_center", problem.b_center, ["c"])
        builder.tensor("sums", partial, ["part", "second"], written=True)
        builder.width(channels, is_static=True)
        builder.define(BLOCK=8 if target.family == "cpu" else 256)
        builder.pass_in(ROWS=rows, ROWS_EACH=ceil_div(rows, parts), PARTS=parts, SPAN=span)
        return [builder.launch(ceil_div(channels, span), parts), *added_up(partial, problem.output, target)]
