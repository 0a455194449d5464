"""Gathers what `netconv report` shows, for a model, a compiled plan, or the times that the C runner has measured."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from netconv.api.session import Session, session_opener
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.assembly import assemble
from netconv.ir.graph import Model
from netconv.runtime.inspection.inspector import inspecting_plan
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.plan.files import is_plan
from netconv.workflows.benchmark.plan_profile import Times, is_times_file, read_times, time_plan
from netconv.workflows.compiling.plan_models import PlanFile
from netconv.workflows.conversion.workflow import open_model
from netconv.workflows.report.content import gather_content, timed_content

log = logging.getLogger(__name__)

_RUNS = 9


def report_content(
    path: Path, times_file: Path | None, runtime: RuntimeOptions, request: InputRequest, onnx: Path | None
) -> dict[str, Any]:
    if times_file is None and is_times_file(path):
        times = read_times(path)
        return timed_content(_model_of(times, path), Path(times.plan).name, times)
    plan = PlanFile(path) if is_plan(path) else None
    model = plan.model_or_stand_in() if plan else open_model(path)
    if times_file:
        return timed_content(model, path.name, read_times(times_file))
    if plan:
        return timed_content(model, path.name, _measured(plan, model, runtime, request))
    return gather_content(model, path.name, session_opener(runtime), request, onnx)


def _model_of(times: Times, times_file: Path) -> Model:
    """The times come from another machine, so their plan may lie elsewhere here."""
    name = Path(times.plan.replace("\\", "/")).name
    for path in (Path(times.plan), times_file.parent / name, Path(name)):
        if path.is_file() and is_plan(path):
            return PlanFile(path).model_or_stand_in()
    log.warning(f"{name} is not here, so the report has no graph. Give the model, and the times with --times.")
    return Model(assemble(21, {}, {}, {}, []))


def _measured(plan: PlanFile, model: Model, runtime: RuntimeOptions, request: InputRequest) -> Times:
    _, inputs = gather_inputs(model, replace(plan.fitted(request), states=plan.pairs))
    with inspecting_plan(Session(plan.path, **vars(runtime))) as inspector:
        layers = time_plan(inspector, inputs, _RUNS)
        device = str(inspector.device)
    shapes = {name: list(array.shape) for name, array in inputs.items() if name not in plan.pairs}
    return Times(plan=str(plan.path), device=device, shapes=shapes, layers=layers)
