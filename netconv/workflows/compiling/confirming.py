"""Validates a new plan's first sample, so that its fingerprints are known to be right."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from netconv.base.errors import NetconvError
from netconv.data.inputs import InputRequest
from netconv.ir.graph import Model
from netconv.runtime.plan.compiled import CompiledPlan
from netconv.runtime.plan_engine import PlanEngine, sample_inputs
from netconv.runtime.session import Session
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.saving import written_temporarily
from netconv.workflows.conversion.workflow import reconvert
from netconv.workflows.validation.comparator import ComparisonSettings
from netconv.workflows.validation.lossy import lossy_passes
from netconv.workflows.validation.subject import PlanBackend
from netconv.workflows.validation.workflow import validate

log = logging.getLogger(__name__)

_UNVALIDATED = "`netconv-run --check` then compares with results that nothing has confirmed."


def agrees_with_reference(model: Model, compiled: CompiledPlan, engine: PlanEngine, family: Any) -> bool:
    """A mismatch is only a notice, since the sample may be random values that the model was not made for."""
    inputs = InputRequest(arrays=sample_inputs(compiled.signature, compiled.samples[0]))
    options = replace(engine.options, device=engine.device.index, kernel_family=family)
    backend = PlanBackend(Session(engine), lambda twin: Session(twin, **vars(options)))  # type: ignore[arg-type]
    try:
        with _with_a_source_to_match(model) as matched:
            result = validate(matched, backend, inputs, ComparisonSettings(label="the plan"), needs_evidence=False)
    except NetconvError as error:
        log.warning(f"The plan could not be validated. {error} {_UNVALIDATED}")
        return False
    if not result.passed:
        outputs = (output for reference in result.references for output in reference.outputs if not output.passed)
        problems = [f"In {output.name!r}, {output.problem}." for output in itertools.islice(outputs, 1)]
        log.warning(" ".join(["The plan's outputs differ from ONNX Runtime's.", *problems, _UNVALIDATED]))
    return result.passed


@contextlib.contextmanager
def _with_a_source_to_match(model: Model) -> Iterator[Model]:
    """A lossy model differs from its source on purpose, so its own ONNX export becomes the source."""
    if not lossy_passes(model):
        yield model
        return
    with written_temporarily(model, "onnx") as files:
        yield reconvert(files[0], ConvertOptions())
