"""A kernel that does nothing but arithmetic, for measuring a device's peak. No model uses it."""

from dataclasses import dataclass

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Problem
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant

_CHAINS, _STEPS = 12, 8


@dataclass(frozen=True)
class MultiplyAdds(Problem):
    rounds: int

    @property
    def flops(self) -> int:
        return 2 * _CHAINS * _STEPS * self.rounds * self.output.view.size


class MultiplyAddsKernel(Variant[MultiplyAdds]):
    name = "multiply_adds"
    templates = ("multiply_adds",)
    solves = MultiplyAdds

    def launches(self, problem: MultiplyAdds, target: Target, tile: Tile) -> list[Launch]:
        builder = LaunchBuilder("multiply_adds", target)
        items = problem.output.view.size // builder.lanes
        builder.tensor("y", problem.output.view, written=True)
        builder.define(CHAINS=_CHAINS, STEPS=_STEPS)
        builder.pass_in(ITEMS=items, ROUNDS=problem.rounds)
        return [builder.launch(items)]
