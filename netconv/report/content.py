"""Everything that the report shows, as plain data."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from netconv.benchmark.profile import profile_layers
from netconv.conversion.original import recorded_source
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.types import Array
from netconv.passes.registry import all_passes
from netconv.report.layout import lay_out
from netconv.runtime.engine import Engine
from netconv.runtime.execution.roofs import measure_roofs
from netconv.runtime.session import Session, locked_engine
from netconv.validation.layers import LayerComparison
from netconv.validation.metrics import DEFAULT_TOLERANCES
from netconv.validation.references import SourceGraph

log = logging.getLogger(__name__)

_ITERS = 9
_NOISE_NOTE = "The timings are too noisy to trust, so no share of the roof is given. Try again on an idle machine."


def gather_content(
    model: Model, title: str, open_session: Callable[[Model], Session], request: InputRequest, onnx: Path | None
) -> dict[str, Any]:
    model, inputs = gather_inputs(model, request)
    with locked_engine(open_session(model)) as engine:
        return _content(engine, title, inputs, onnx)


def _content(engine: Engine, title: str, inputs: Mapping[str, Array], onnx: Path | None) -> dict[str, Any]:
    model = engine.model
    profile, decisions = profile_layers(engine, inputs, _ITERS, measure_roofs(engine.device)), _decisions(model)
    if profile.is_noisy:
        log.warning(_NOISE_NOTE)
    layers = [
        asdict(row)
        | {"decisions": decisions[row.name], "leave_alone": None}
        | ({"leave_alone": shlex.quote(f"--disable-fusing={row.name}")} if row.name in model.source_layers else {})
        for row in profile.layers
    ]
    return {
        "title": title,
        "device": str(engine.device),
        "precision": engine.options.precision,
        "shapes": {name: array.shape for name, array in inputs.items()},
        "roofs": asdict(profile.roofs),
        "roofs_note": _NOISE_NOTE if profile.is_noisy else "Winograd and caches can beat it.",
        "tolerance": DEFAULT_TOLERANCES[engine.options.precision],
        "layers": layers,
        "graph": lay_out(model),
        **_errors(engine, inputs, onnx),
    }


def _decisions(model: Model) -> dict[str, list[dict[str, Any]]]:
    switchable, by_layer = {each.name for each in all_passes()}, defaultdict(list)
    for decision in model.decisions:
        has_flag = decision.outcome == "applied" and decision.pass_name in switchable
        for name in decision.layers:
            flag = shlex.join(["--disable-pass", f"{decision.pass_name}={name}"]) if has_flag else None
            by_layer[name].append(decision.as_json() | {"flag": flag})
    return by_layer


def _errors(engine: Engine, inputs: Mapping[str, Array], onnx: Path | None) -> dict[str, Any]:
    """The rest of the page is worth having without them."""
    try:
        source = SourceGraph(onnx or recorded_source(engine.model), engine.model)
        comparison = LayerComparison(engine, source, inputs, DEFAULT_TOLERANCES[engine.options.precision])
    except NetconvError as error:
        if onnx:
            raise
        log.warning(note := f"The report shows no errors by depth. {error}")
        return {"errors": [], "errors_note": note}
    errors = [
        {"name": each.name, "cumulative": each.cumulative.max_error, "isolated": each.isolated.max_error}
        | {"problem": each.isolated.problem or each.cumulative.problem}
        for each in comparison.layers
    ]
    first = comparison.first_divergent()
    note = f"{first.name} is the first layer to diverge." if first else "Every layer agrees."
    return {"errors": errors, "errors_note": note}
