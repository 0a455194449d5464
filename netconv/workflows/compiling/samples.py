"""The inputs that a plan carries, for `netconv-run --check` and for warming up."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from netconv.base.errors import NetconvError
from netconv.data.inputs import random_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.runtime.coverage.covering import Coverage
from netconv.runtime.coverage.specializer import Specializer
from netconv.runtime.inspection.fingerprinting import take_fingerprints
from netconv.runtime.plan.compiled import CompiledPlan, Sample, SampleInput
from netconv.runtime.plan.signature import Signature
from netconv.runtime.plan.specialization import PackedConstant
from netconv.runtime.plan_engine import PlanEngine, sample_inputs

log = logging.getLogger(__name__)

# Primes, so that the rows and channels of an input all differ. A model may have many states, which get the shorter.
_PATTERN_LENGTH, _SHORT_PATTERN_LENGTH = 65521, 1021
_MOST_SAMPLES = 32
# Warming up takes about as long as this many launches, which a large decoder's start should not wait for.
_MOST_WARMING_LAUNCHES = 1500


def planned_samples(
    model: Model, signature: Signature, specializer: Specializer, coverage: Coverage, given: Mapping[str, Array] | None
) -> list[Sample]:
    """Returns a typical sample, and a small one for each specialization."""
    states = specializer.skeleton.plan.pairs
    lengths = {
        each.name: min(signature.most_elements(each), _SHORT_PATTERN_LENGTH if each.name in states else _PATTERN_LENGTH)
        for each in signature.inputs
    }
    values = random_inputs(model, {name: (length,) for name, length in lengths.items()}, 0)
    patterns = {name: PackedConstant(array) for name, array in values.items()}

    def inputs_at(sizes: tuple[int, ...]) -> tuple[SampleInput, ...]:
        by_number = dict(enumerate(sizes))
        return tuple(
            SampleInput(signature.shape_of(axes, by_number), patterns[n]) for n, _, axes, _ in signature.inputs
        )

    first = inputs_at(coverage.typical_sizes)
    if given is not None:
        first = tuple(SampleInput(given[p.name].shape, PackedConstant(given[p.name].ravel())) for p in signature.inputs)
    wanted = dict.fromkeys((sizes, each in specializer.safe) for each, sizes in coverage.small_sizes.items())
    usual = [each for each in specializer.schedules if each not in specializer.safe]
    has_choices = sum(not is_safe for _, is_safe in wanted) > 1
    warms_up = has_choices and sum(len(each.launches) for each in usual) <= _MOST_WARMING_LAUNCHES
    samples = [Sample(first)]
    for sizes, is_safe in wanted:
        if is_safe or has_choices:
            samples.append(Sample(inputs_at(sizes), is_safe=is_safe, warms_up=warms_up and not is_safe))
    return samples[:_MOST_SAMPLES]


def with_fingerprints(
    compiled: CompiledPlan, engine: PlanEngine, specializer: Specializer, samples: list[Sample]
) -> CompiledPlan:
    def taken() -> Iterator[Sample]:
        for sample in samples:
            inputs = sample_inputs(compiled.signature, sample)
            try:
                fingerprints = take_fingerprints(
                    engine, specializer.schedules.__getitem__, inputs, is_safe=sample.is_safe
                )
                if sample.warms_up:
                    engine.run(inputs)  # which also looks at what the kernels report
            except NetconvError as error:
                if sample is samples[0]:
                    log.warning(f"The plan has no sample for --check. Give one that runs, with --input. {error}")
                    return
            else:
                yield sample._replace(fingerprints=fingerprints)

    return replace(compiled, samples=tuple(taken()))
