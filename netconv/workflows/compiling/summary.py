"""What `compile` and `inspect` say about a plan's file."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from netconv.runtime.coverage.covering import Coverage
from netconv.runtime.plan.compiled import CompiledPlan
from netconv.runtime.plan.origin import PlanOrigin


@dataclass(frozen=True, kw_only=True)
class PlanSummary:
    file: str
    bytes: int
    device: str
    device_kind: str
    kernel_family: str
    precision: str
    ranges: dict[str, str]  # of each dimension, as --input-shape takes it
    sums: dict[str, list[str | int]]  # the terms of each dimension that must be a sum of others
    inputs: dict[str, str]  # each with its type
    outputs: dict[str, str]
    state: dict[str, str]
    specializations: list[int]  # how many each segment has
    programs: int
    has_binaries: bool
    checked_layers: int  # the fingerprints of all samples
    is_validated: bool
    # Only from `compile`:
    combinations: int | None = None  # of the sizes in the ranges
    refused_combinations: int | None = None  # by the model itself
    is_exhaustive: bool | None = None  # each combination was tried
    depends_on_data: bool | None = None  # so counts and conditions were drawn at random

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def summarize(compiled: CompiledPlan, path: Path, size: int, coverage: Coverage | None = None) -> PlanSummary:
    signature, origin = compiled.signature, PlanOrigin.from_text(compiled.origin)
    state = compiled.plan.pairs
    summary = PlanSummary(
        file=str(path),
        bytes=size,
        device=compiled.device.name,
        device_kind=compiled.device.kind,
        kernel_family=origin.kernel_family,
        precision=origin.options.get("precision") or "fp32",
        ranges={dimension.name: dimension.span for dimension in signature.dimensions},
        sums={
            each.name: [*(signature.dimensions[term].name for term in each.terms), *filter(None, [each.constant])]
            for each in signature.dimensions
            if each.terms
        },
        inputs={planned.name: signature.type_text(planned) for planned in signature.inputs},
        outputs={
            name: f"{dtype}[{', '.join(str(dim if dim != '' else '?') for dim in dims) if dims is not None else '...'}]"
            for name, dtype, dims in signature.outputs
            if name not in state.values()
        },
        state=state,
        specializations=[len(segment.specializations) for segment in compiled.plan.segments],
        programs=len(compiled.sources()),
        has_binaries=bool(compiled.binaries),
        checked_layers=sum(len(sample.fingerprints) for sample in compiled.samples),
        is_validated=compiled.is_validated,
    )
    if coverage is None:
        return summary
    return replace(
        summary,
        combinations=coverage.combinations,
        refused_combinations=coverage.refused,
        is_exhaustive=coverage.is_exhaustive,
        depends_on_data=coverage.depends_on_data,
    )
