"""Compiles specializations until every size in a signature's ranges has one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from netconv.base.errors import NetconvError
from netconv.runtime.coverage.cases import MOST_COMBINATIONS, all_cases, combinations, sampled_cases
from netconv.runtime.coverage.data_values import Findings
from netconv.runtime.coverage.specializer import Specializer
from netconv.runtime.coverage.walk import Walk
from netconv.runtime.plan.signature import Signature
from netconv.runtime.plan.specialization import Specialization


@dataclass(frozen=True)
class Coverage:
    """A set of sizes has one for each dimension."""

    combinations: int  # of the sizes in the ranges
    is_exhaustive: bool  # each of them was tried
    refused: int  # how many of them the model itself does not take, as far as is known
    depends_on_data: bool  # then the counts and conditions were drawn at random
    unbounded: tuple[str, ...]  # the tensors whose values decide sizes, and have no known bound
    typical_sizes: tuple[int, ...]
    small_sizes: dict[Specialization, tuple[int, ...]]  # that lead to each


def cover(specializer: Specializer, signature: Signature, preferred: Mapping[int, int] | None = None) -> Coverage:
    """Kernels are chosen for the sizes that come first: the `preferred` ones, by dimension, and then typical ones.

    The grids come last, and find what the random sample has missed.
    """
    dimensions, random = signature.dimensions, np.random.default_rng(0)
    is_exhaustive = combinations(dimensions) <= MOST_COMBINATIONS
    findings = Findings()
    if preferred:
        fixed = [each._replace(low=preferred[n], high=preferred[n]) for n, each in enumerate(dimensions)]
        Walk(specializer, findings, sampled_cases(fixed, random), is_safe=False).run(signature)
    count, refused, typical = 0, 0, None
    for is_safe in (False, True):
        if is_safe and not any(each.has_fallback for each in specializer.schedules):
            break
        for cases in (sampled_cases(dimensions, random), *all_cases(dimensions, random)):
            accepted = Walk(specializer, findings, cases, is_safe=is_safe).run(signature)
            if typical is None and accepted.any():
                pairs = zip(dimensions, cases.sizes, strict=True)
                off_centre = sum(((2 * size - d.low - d.high) / (d.high + 1)) ** 2 for d, size in pairs if not d.terms)
                case = cases.ranked(accepted, off_centre, 0)
                typical = tuple(cases.at(size, case) for size in cases.sizes)
            if is_exhaustive and not is_safe and not cases.is_sample:
                count += int(cases.allowed().sum())
                refused += int((cases.allowed() & ~accepted).sum())
    if findings.unbounded:
        negatives = replace(sampled_cases(dimensions, random), are_optional=True)
        Walk(specializer, findings, negatives, is_safe=False).run(signature)
    if typical is None and findings.unbounded:  # no guess fits, but the caller may have an input that does
        typical = tuple(each.high for each in dimensions)
    if typical is None:
        errors = [refusal.error for segment in specializer.segments for refusal in segment.refusals]
        raise errors[0] if errors else NetconvError("--input-shape: the ranges contradict each other.")
    specializer.is_sampled = findings.depends_on_data or not is_exhaustive
    return Coverage(
        combinations=count or combinations(dimensions),
        is_exhaustive=is_exhaustive,
        refused=0 if findings.depends_on_data else refused,
        depends_on_data=findings.depends_on_data,
        unbounded=tuple(findings.unbounded),
        typical_sizes=typical,
        small_sizes=findings.small_sizes,
    )
