"""Everything that the report shows, as plain data."""

import contextlib
import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from netconv.base.errors import NetconvError
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.passes.registry import all_passes
from netconv.runtime.compiler.support import why_it_cannot_run
from netconv.runtime.inspection.inspector import Inspector, inspecting
from netconv.runtime.inspection.peaks import measure_peaks
from netconv.runtime.session import Session
from netconv.workflows.benchmark.plan_profile import Times, layer_rows
from netconv.workflows.benchmark.profile import LayerFlag, LayerProfile, profile_layers
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.conversion.summary import Fate, planned_fates
from netconv.workflows.report.layout import lay_out
from netconv.workflows.validation.choices import same_draws, with_same_order
from netconv.workflows.validation.layers import LayerComparison
from netconv.workflows.validation.references import SourceGraph
from netconv.workflows.validation.tolerances import output_tolerances

log = logging.getLogger(__name__)

_ITERS = 9
_NOISE_NOTE = "The timings are too noisy to trust, so no share of the peak is given. Try again on an idle machine."


def gather_content(
    model: Model, title: str, open_session: Callable[[Model], Session], request: InputRequest, onnx: Path | None
) -> dict[str, Any]:
    if problem := why_it_cannot_run(model):
        log.warning(f"The report shows no times and no errors, because {problem}")
        rows = [_planned_row(fate) for fate in planned_fates(model)]
        return _graph_content(model, title, rows) | {"roofs": None, "shapes": {}, "errors": [], "summary": problem}
    model, inputs = gather_inputs(model, request)
    with inspecting(open_session(model)) as inspector:
        return _content(inspector, title, inputs, onnx)


def timed_content(model: Model, title: str, times: Times) -> dict[str, Any]:
    """Shows a plan's times on its model's graph. The plan's own layers are all that is shown if the model is gone."""
    rows = {row.name: row for row in layer_rows(times.layers)}
    for fate in planned_fates(model):
        row = rows.setdefault(fate.name, replace(_planned_row(fate), status="OPTIMIZED_OUT"))
        if not row.type:
            rows[fate.name] = replace(_planned_row(fate), absorbed_by=row.absorbed_by)
    shown: dict[str, Any] = {
        "device": times.device,
        "precision": "",
        "shapes": times.shapes,
        "roofs": None,
        "errors": [],
    }
    return _graph_content(model, title, list(rows.values())) | shown


def _planned_row(fate: Fate) -> LayerProfile:
    if fate.status == "UNSUPPORTED":
        return LayerProfile(fate.name, fate.status, fate.type, flags=[LayerFlag("unsupported", fate.reason)])
    return LayerProfile(fate.name, fate.status, fate.type, fate.reason)


def _graph_content(model: Model, title: str, rows: Sequence[LayerProfile]) -> dict[str, Any]:
    decisions = _decisions(model)
    layers = [
        asdict(row)
        | {"decisions": decisions[row.name], "leave_alone": None}
        | ({"leave_alone": shlex.quote(f"--disable-fusing={row.name}")} if row.name in model.source_layers else {})
        for row in rows
    ]
    return {"title": title, "layers": layers, "graph": lay_out(model)}


def _content(inspector: Inspector, title: str, inputs: Mapping[str, Array], onnx: Path | None) -> dict[str, Any]:
    profile = profile_layers(inspector, inputs, _ITERS, measure_peaks(inspector.device))
    if profile.is_noisy:
        log.warning(_NOISE_NOTE)
    return {
        **_graph_content(inspector.model, title, profile.layers),
        "device": str(inspector.device),
        "precision": inspector.precision,
        "shapes": {name: array.shape for name, array in inputs.items()},
        "roofs": asdict(profile.peaks),
        "roofs_note": _NOISE_NOTE if profile.is_noisy else "Winograd and caches can beat it.",
        "tolerance": _tolerance(inspector),
        **_errors(inspector, inputs, onnx),
    }


def _decisions(model: Model) -> dict[str, list[dict[str, Any]]]:
    switchable, by_layer = {known_pass.name for known_pass in all_passes()}, defaultdict(list)
    for decision in model.decisions:
        has_flag = decision.outcome == "applied" and decision.pass_name in switchable
        for name in decision.layers:
            flag = shlex.join(["--disable-pass", f"{decision.pass_name}={name}"]) if has_flag else None
            by_layer[name].append({**decision.as_json(), "flag": flag})
    return by_layer


def _tolerance(inspector: Inspector) -> float:
    return max(output_tolerances(inspector.model, inspector.precision).values())


def _errors(inspector: Inspector, inputs: Mapping[str, Array], onnx: Path | None) -> dict[str, Any]:
    """The rest of the page is worth having without them."""
    try:
        path, tolerance = onnx or recorded_source(inspector.model), _tolerance(inspector)
        draws = same_draws(inspector, inputs, tolerance)
        comparison = LayerComparison(inspector, SourceGraph(path, inspector.model, draws), inputs, tolerance)
        if comparison.first_divergent() and (ties := with_same_order(draws, inspector, inputs)).scores:
            with contextlib.suppress(NetconvError):
                comparison = LayerComparison(inspector, SourceGraph(path, inspector.model, ties), inputs, tolerance)
    except NetconvError as error:
        if onnx:
            raise
        log.warning(note := f"The report shows no errors by depth. {error}")
        return {"errors": [], "errors_note": note}
    errors = [
        {"name": layer.name, "cumulative": layer.cumulative.max_error, "isolated": layer.isolated.max_error}
        | {"problem": layer.isolated.problem or layer.cumulative.problem}
        for layer in comparison.layers
    ]
    first = comparison.first_divergent()
    note = f"{first.name} is the first layer to diverge." if first else "Every layer agrees."
    return {"errors": errors, "errors_note": note}
