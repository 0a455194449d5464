"""Runs a model once, and describes the plan that the run has compiled."""

from collections.abc import Callable
from typing import Any

from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.graph import Model
from netconv.runtime.inspection.inspector import inspecting_plan
from netconv.runtime.session import Session


def plan_report(model: Model, open_session: Callable[[Model], Session], request: InputRequest) -> dict[str, Any]:
    """A run is needed, because the data decides which segments run, and at which sizes."""
    model, inputs = gather_inputs(model, request)
    session = open_session(model)
    session.run(inputs)
    with inspecting_plan(session) as inspector:
        return inspector.describe_last_run()
