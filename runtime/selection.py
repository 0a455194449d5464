"""Picks a kernel variant and a tile for each problem: the cheapest by the variants' own estimates."""

from dataclasses import dataclass
from typing import Any

from netconv.kernels.launch import Launch
from netconv.kernels.problems import Problem
from netconv.kernels.registry import VARIANTS
from netconv.kernels.target import Target
from netconv.kernels.variant import Tile, Variant


@dataclass(frozen=True)
class Candidate:
    variant: Variant[Any]
    tile: Tile
    cost: float

    @property
    def name(self) -> str:
        """Such as `conv_direct:6x4`."""
        return self.variant.name + (f":{'x'.join(map(str, self.tile))}" if self.tile else "")

    def is_named(self, name: str) -> bool:
        return name in (self.name, self.variant.name)

    def launches(self, problem: Problem, target: Target) -> list[Launch]:
        return self.variant.launches(problem, target, self.tile)


def _variants(problem: Problem, target: Target) -> list[Variant[Any]]:
    return [each for each in VARIANTS if isinstance(problem, each.solves) and each.family in (None, target.family)]


def candidates(problem: Problem, target: Target) -> list[Candidate]:
    """Everything that can solve the problem, best first."""
    found = [
        Candidate(variant, tile, cost)
        for variant in _variants(problem, target)
        if variant.refusal(problem, target) is None
        for tile, cost in variant.costs(problem, target).items()
    ]
    return sorted(found, key=lambda candidate: (candidate.variant.is_fallback, candidate.cost))


def why_fallback(problem: Problem, target: Target) -> str:
    refusals = [
        f"{variant.name}: {refusal}"
        for variant in _variants(problem, target)
        if (refusal := variant.refusal(problem, target))
    ]
    return "fallback kernel; " + ("; ".join(refusals) or f"the {target.family} family has no other")
