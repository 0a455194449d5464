"""Everything that the report shows, as plain data."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from netconv.analysis.modules import layer_modules
from netconv.base.errors import NetconvError
from netconv.data.guessing import fitting_guess
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.passes.registry import all_passes
from netconv.runtime.compiler.support import check_support, why_it_cannot_run
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.inspection.peaks import measure_peaks
from netconv.runtime.session import Session
from netconv.workflows.benchmark.plan_profile import Times, layer_rows
from netconv.workflows.benchmark.profile import LayerFlag, LayerProfile
from netconv.workflows.conversion.summary import Fate, planned_fates
from netconv.workflows.report.comparison import compared, require_one_source
from netconv.workflows.report.costs import Costs, weights_by_layer
from netconv.workflows.report.layout import lay_out
from netconv.workflows.report.timing import profiles_of, timings_of
from netconv.workflows.report.verdict import Verdict, unchecked, verdict_of
from netconv.workflows.validation.subject import Subject

log = logging.getLogger(__name__)

_MODULES = 8
_NOISE_NOTE = "The timings are too noisy to trust, so no share of the peak is given. Try again on an idle machine."


@dataclass(frozen=True)
class ReportSettings:
    """How to feed, run and check a model."""

    open_session: Callable[[Model], Session]
    request: InputRequest
    onnx: Path | None
    tolerance: float | None


class _Measured(NamedTuple):
    content: dict[str, Any]
    costs: Costs
    verdict: Verdict


def gather_content(model: Model, title: str, settings: ReportSettings) -> dict[str, Any]:
    if problem := why_it_cannot_run(model):
        log.warning(f"The report shows no times and no errors, because {problem}")
        costs = Costs(model, [_planned_row(fate) for fate in planned_fates(model)], weights_by_layer(model))
        headline = "The model cannot run, so it has no times and no errors."
        return _content(title, costs, Verdict("fail", headline, problem))
    fitted, inputs = gather_inputs(model, settings.request)
    (measured,) = _measured([fitted], [title], inputs, settings)
    return {**measured.content, "guessed": _guessed_inputs(model, settings.request)}


def compared_content(models: Sequence[Model], titles: Sequence[str], settings: ReportSettings) -> dict[str, Any]:
    """Returns the first model's content, which holds the second's and their comparison. Both get the same inputs."""
    require_one_source(titles, models)
    for model in models:
        check_support(model)
    first, inputs = gather_inputs(models[0], settings.request)
    same = InputRequest(shapes={name: array.shape for name, array in inputs.items()}, arrays=inputs)
    try:
        second, _ = gather_inputs(models[1], same)
    except NetconvError as error:
        advice = "Give sizes that both take, with --input-shape."
        raise NetconvError(f"{titles[1]} does not take the inputs of {titles[0]}. {error} {advice}") from error
    a, b = _measured([first, second], titles, inputs, settings)
    return {
        **a.content,
        "guessed": _guessed_inputs(models[0], settings.request),
        "other": b.content,
        "comparison": compared([a.costs, b.costs], [a.verdict, b.verdict]),
    }


def timed_content(model: Model, title: str, times: Times) -> dict[str, Any]:
    """Shows a plan's times on its model's graph. If the model is gone, it shows only the plan's own layers."""
    rows = {row.name: row for row in layer_rows(times.layers)}
    for fate in planned_fates(model):
        row = rows.setdefault(fate.name, replace(_planned_row(fate), status="OPTIMIZED_OUT"))
        if not row.type:
            rows[fate.name] = replace(_planned_row(fate), absorbed_by=row.absorbed_by)
    costs = Costs(model, list(rows.values()), weights_by_layer(model))
    verdict = unchecked("These are the times of a compiled plan. `netconv validate` checks a plan's outputs.")
    return _content(title, costs, verdict) | {"device": times.device, "shapes": times.shapes}


def _guessed_inputs(model: Model, request: InputRequest) -> list[str]:
    """The inputs with a size that neither the model nor the user has given."""
    return [] if request.is_given else fitting_guess(model, request.shapes, request.batch).guessed_inputs


def _measured(
    models: Sequence[Model], titles: Sequence[str], inputs: dict[str, Array], settings: ReportSettings
) -> list[_Measured]:
    """Times the models, and then validates them, since further inputs can make a session choose safer kernels."""
    all_weights = [weights_by_layer(model) for model in models]
    subjects = [Subject(model, settings.open_session, settings.tolerance, "the model") for model in models]
    sessions = [subject.session for subject in subjects if subject.session]
    with inspecting(sessions[0]) as inspector:
        peaks = measure_peaks(inspector.device)
    profiles = profiles_of(sessions, inputs, peaks)
    timings = timings_of(sessions, inputs)
    results = []
    for title, subject, weights, profile, timing in zip(titles, subjects, all_weights, profiles, timings, strict=True):
        if profile.is_noisy:
            log.warning(_NOISE_NOTE)
        costs = Costs(subject.model, profile.layers, weights)
        ran = subject.ran()
        verdict = verdict_of(subject, inputs, settings.request, settings.onnx)
        content = _content(title, costs, verdict) | {
            "device": ran.device,
            "precision": ran.precision,
            "shapes": {name: array.shape for name, array in inputs.items()},
            "run_ms": timing.median_ms,
            "is_noisy": timing.is_noisy or profile.is_noisy,
            "roofs": asdict(profile.peaks),
            "roofs_note": _NOISE_NOTE
            if profile.is_noisy
            else "The line is the measured peak. Winograd's method and caches can beat it.",
        }
        results.append(_Measured(content, costs, verdict))
    return results


def _planned_row(fate: Fate) -> LayerProfile:
    if fate.status == "UNSUPPORTED":
        return LayerProfile(fate.name, fate.status, fate.type, flags=[LayerFlag("unsupported", fate.reason)])
    return LayerProfile(fate.name, fate.status, fate.type, fate.reason)


def _content(title: str, costs: Costs, verdict: Verdict) -> dict[str, Any]:
    model = costs.model
    decisions = _decisions(model)
    modules = layer_modules(model)
    layers = [
        {
            **asdict(row),
            "decisions": decisions[name],
            "module": modules.get(name, ""),
            "hidden": costs.hidden.get(name),
            "operator": costs.operator_of(name),
            "weights": costs.of([name])["bytes"],
            "leave_alone": shlex.quote(f"--disable-fusing={name}") if name in model.source_layers else None,
        }
        for name, row in costs.rows.items()
    ]
    return {
        "title": title,
        "shapes": {},
        "verdict": asdict(verdict),
        "totals": costs.of(costs.rows),
        "modules": costs.by_module(_MODULES),
        "operators": costs.by_operator(),
        "layers": layers,
        "graph": lay_out(costs),
    }


def _decisions(model: Model) -> dict[str, list[dict[str, Any]]]:
    switchable = {known_pass.name for known_pass in all_passes()}
    by_layer = defaultdict(list)
    for decision in model.decisions:
        has_flag = decision.outcome == "applied" and decision.pass_name in switchable
        for name in decision.layers:
            flag = shlex.join(["--disable-pass", f"{decision.pass_name}={name}"]) if has_flag else None
            by_layer[name].append({**decision.as_json(), "flag": flag})
    return by_layer
