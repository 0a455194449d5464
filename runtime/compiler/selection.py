"""Picks a kernel variant and a tile for each problem: the cheapest by the variants' own estimates."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.sizes.size import for_speed, size_hint, without_guards
from netconv.ir.types import FLOAT64, Shape
from netconv.kernels.core.fused_convs import FusedConvs
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import IntegerConv, Problem
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.registry import VARIANTS
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.tuning_cache import TunedConfig, problem_key
from netconv.runtime.plan.failures import KernelError, KernelFailure

_MUCH_SLOWER = 1.25
_COST_RANGE = 16


@dataclass(frozen=True)
class Candidate:
    variant: Variant[Any]
    tile: Tile
    cost: float

    @property
    def name(self) -> str:
        """The variant with its tile, such as `conv_direct:6x4`."""
        return self.variant.name + (f":{'x'.join(map(str, self.tile))}" if self.tile else "")

    def is_named(self, name: str) -> bool:
        return name in (self.name, self.variant.name)

    def launches(self, problem: Problem, target: Target) -> list[Launch]:
        return self.variant.launches(problem, target, self.tile)

    def required_local_size(self, problem: Problem, target: Target) -> Shape | None:
        """The work-group size that the candidate requires, or None if it takes any."""
        return next(
            (launch.local_size for launch in self.launches(problem, target) if launch.requires_local_size), None
        )


def _variants(problem: Problem, target: Target) -> list[Variant[Any]]:
    return [
        variant for variant in VARIANTS if type(problem) is variant.solves and variant.family in (None, target.family)
    ]


def _refusal(variant: Variant[Any], problem: Problem, target: Target) -> str | None:
    if not variant.takes_float64 and any(view.dtype == FLOAT64 for view in problem.views()):
        return "it takes no float64"
    return variant.refusal(problem, target)


def able_variants(problem: Problem, target: Target) -> list[Variant[Any]]:
    return [variant for variant in _variants(problem, target) if _refusal(variant, problem, target) is None]


def candidates(problem: Problem, target: Target) -> list[Candidate]:
    """Lists everything that can solve the problem, best first."""
    able = able_variants(problem, target)
    if sum(not variant.is_fallback for variant in able) > 1:
        _guard_near_hint(for_speed(problem.output.view.size))
    found = without_guards(
        lambda: [Candidate(variant, *entry) for variant in able for entry in variant.costs(problem, target).items()]
    )
    return sorted(found, key=lambda candidate: (candidate.variant.is_fallback, candidate.cost))


def _guard_near_hint(size: int) -> bool:
    """Keeps the size near its hint, for which the choice by cost is made.

    Comparing a size that varies records a guard, which is all that this is called for.
    """
    hint = max(size_hint(size), _COST_RANGE)
    return size <= hint * _COST_RANGE and (hint <= _COST_RANGE**2 or hint // _COST_RANGE <= size)


def _why_refused(problem: Problem, target: Target) -> str:
    refusals = [
        f"{variant.name}: {refusal}"
        for variant in _variants(problem, target)
        if (refusal := _refusal(variant, problem, target))
    ]
    return "; ".join(refusals) or f"the {target.family} family has no kernel for it"


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    local_size: Shape | None = None
    note: str = ""
    is_forced: bool = False
    is_tuned: bool = False
    displaces: bool = False  # forced, in place of a kernel that is estimated to be much faster
    ranked: Sequence[Candidate] = field(default=(), compare=False)  # all that could have been chosen
    largest_group: int | None = None  # where the built kernel takes less than the device

    def launches(self, problem: Problem, target: Target) -> list[Launch]:
        launches = self.candidate.launches(problem, _limited(target, self.largest_group))
        return [_with_local_size(launch, self.local_size) for launch in launches] if self.local_size else launches


def _limited(target: Target, largest_group: int | None) -> Target:
    return replace(target, largest_group=min(largest_group, target.largest_group)) if largest_group else target


def _with_local_size(launch: Launch, local_size: Shape) -> Launch:
    """Applies a local size. A kernel with fewer dimensions gets the rest of the work-group along its last."""
    rank = len(launch.extents)
    local = (*(*local_size, 1, 1)[: rank - 1], math.prod(local_size[rank - 1 :]))
    return launch if launch.requires_local_size else replace(launch, local_size=local)


@dataclass(frozen=True)
class KernelSelector:
    """The user's choice comes first, then what tuning found, then the estimates."""

    target: Target
    kernels: Mapping[str, str] = field(default_factory=dict)  # by source layer
    local_sizes: Mapping[str, Shape] = field(default_factory=dict)
    tuned: Mapping[str, TunedConfig] = field(default_factory=dict)  # by `problem_key`
    failures: Mapping[str, Sequence[KernelFailure]] = field(default_factory=dict)  # by layer

    @property
    def identity(self) -> Hashable:
        """Equal for selectors that choose alike."""
        choices = self.kernels, self.local_sizes, self.tuned, self.failures
        return self.target, *(frozenset(each.items()) for each in choices)

    def _failures(self, names: Sequence[str]) -> list[KernelFailure]:
        return list(dict.fromkeys(failure for name in names for failure in self.failures.get(name, ())))

    def _largest_group(self, names: Sequence[str]) -> int | None:
        return min((failure.largest_group for failure in self._failures(names) if failure.largest_group), default=None)

    def _usable(self, problem: Problem, names: Sequence[str]) -> list[Candidate]:
        broken = [failure.kernel for failure in self._failures(names) if not failure.largest_group]
        ranked = candidates(problem, _limited(self.target, self._largest_group(names)))
        if self.target.is_outlier_safe and not isinstance(problem, IntegerConv):  # whose sums are exact
            forced = self._forced(names) or ""
            ranked = [each for each in ranked if not each.variant.fails_on_outliers or each.is_named(forced)]
        return [candidate for candidate in ranked if not any(map(candidate.is_named, broken))] if broken else ranked

    def _forced(self, names: Sequence[str]) -> str | None:
        return next(filter(None, map(self.kernels.get, names)), None)

    def check_overrides(self, layers: Sequence[LayerWork]) -> None:
        options: dict[str, list[Candidate]] = defaultdict(list)  # by source layer, which may run in several parts
        for layer in layers:
            forced = [name for name in layer.names if name in self.kernels]
            if len({self.kernels[name] for name in forced}) > 1:
                raise NetconvError(f"--kernel: the layers that run in {layer.name!r} cannot have different kernels.")
            for name in forced if layer.problems else ():
                options[name] += (option for problem in layer.problems for option in self._usable(problem, layer.names))
        for name, usable in options.items():
            if not any(option.is_named(self.kernels[name]) for option in usable):
                available = ", ".join(dict.fromkeys(option.name for option in usable))
                raise NetconvError(
                    f"--kernel: layer {name!r} cannot run {self.kernels[name]!r}. It can run: {available}."
                )

    def idle_override(self, model: Model, layers: Iterable[LayerWork]) -> str | None:
        """Returns a message about a choice that none of these layers follows. A layer in a subgraph may run later."""
        if not self.kernels and not self.local_sizes:
            return None
        running = {name for layer in layers for name in layer.names}
        running |= {operation.name for operation in model.operations()} - {node.name for node in model.graph.nodes}
        for option, choices in (("--kernel", self.kernels), ("--local-size", self.local_sizes)):
            used = {choice for name, choice in choices.items() if name in running}
            if idle := [name for name, choice in choices.items() if choice not in used]:
                return f"{option}: layer {min(idle)!r} launches no kernel."
        return None

    def choose(self, problem: Problem, names: Sequence[str]) -> Choice:
        ranked, failures = self._usable(problem, names), self._failures(names)
        if not ranked:
            raise KernelError(failures[::-1])
        notes = list(map(str, failures))
        if ranked[0].variant.is_fallback and not failures:
            notes.append(f"the fast kernels refuse it; {_why_refused(problem, self.target)}")
        default = Choice(ranked[0], note="; ".join(notes), ranked=ranked, largest_group=self._largest_group(names))
        forced, local_size = self._forced(names), next(filter(None, map(self.local_sizes.get, names)), None)
        if forced or local_size:
            ranked = [candidate for candidate in ranked if forced and candidate.is_named(forced)] or ranked
            candidate = self._taking(local_size, ranked, problem, names) if local_size else ranked[0]
            choice = replace(default, candidate=candidate, local_size=local_size, is_forced=True)
            best = default.candidate
            if candidate.variant.is_fallback > best.variant.is_fallback or candidate.cost > _MUCH_SLOWER * best.cost:
                flag = "--kernel" if forced else "--local-size"
                return replace(choice, note=f"forced by {flag}, in place of {best.name}", displaces=True)
            return choice
        if self.tuned and not failures and (tuned := without_guards(lambda: self._tuned_for(problem))):
            for candidate in ranked:
                if (candidate.name, candidate.variant.version) == (tuned.kernel, tuned.version):
                    return Choice(candidate, tuned.local_size, default.note or "tuned", is_tuned=True, ranked=ranked)
        return default

    def _tuned_for(self, problem: Problem) -> TunedConfig | None:
        """A result for a model whose sizes vary also holds where they are fixed at those that it was tuned for."""
        targets = dict.fromkeys([self.target, replace(self.target, sizes_vary=True)])
        return next(filter(None, (self.tuned.get(problem_key(problem, target)) for target in targets)), None)

    def _taking(self, local_size: Shape, ranked: list[Candidate], problem: Problem, names: Sequence[str]) -> Candidate:
        sizes = set()
        for candidate in ranked:
            required = candidate.required_local_size(problem, self.target)
            if required is None or (*required, 1, 1)[:3] == (*local_size, 1, 1)[:3]:
                return candidate
            sizes.add(required[0])
        listed = " or ".join(f"{size},1,1" for size in sorted(sizes))
        raise NetconvError(f"--local-size: with {self._forced(names)}, layer {names[0]!r} takes only {listed}.")

    def fusion_obstacle(self, problem: Problem, names: Sequence[str]) -> str | None:
        together, forced = self._usable(problem, names), self._forced(names)
        if not together:
            return "; ".join(map(str, self._failures(names))) or _why_refused(problem, self.target)
        if forced:
            return None if any(candidate.is_named(forced) for candidate in together) else f"--kernel asks for {forced}"
        if not isinstance(problem, FusedConvs):
            return None
        if together[0].cost - self._saving(problem) > self._cost_apart(problem.parts):
            return "two kernels are estimated to be faster"
        return None

    def _saving(self, fused: FusedConvs) -> float:
        """What one kernel saves over several: their launches, and storing and loading the tensors between them."""
        costs, cores = self.target.cpu_costs, self.target.cores
        between = (size_hint(part.output.view.size) for part in fused.parts[:-1])
        return sum(costs.element * size + costs.launch * cores for size in between)

    def _cost_apart(self, parts: Sequence[Problem]) -> float:
        """Estimates the cost of the parts as two kernels, split at the best place."""
        return min(self._cost(parts[:cut]) + self._cost(parts[cut:]) for cut in range(1, len(parts)))

    def _cost(self, parts: Sequence[Problem]) -> float:
        if len(parts) == 1:
            return candidates(parts[0], self.target)[0].cost
        fused = FusedConvs.of(*parts)
        together = [each.cost - self._saving(fused) for each in candidates(fused, self.target)[:1]] if fused else []
        return min([*together, self._cost_apart(parts)])
