"""Reads the weights and the gradients of a training step from the device."""

import numpy as np

from netconv.ir.types import Array
from netconv.runtime.session import Session, call_with_engine
from netconv.workflows.training.objectives import GRADIENT
from netconv.workflows.training.weights import in_source_layout


def read_state(session: Session, name: str) -> Array:
    """Reads a state, in the source's layout."""
    array, state = call_with_engine(session, lambda engine: (engine.state.read(name), engine.model.states[name]))
    return np.asarray(in_source_layout(array, state), order="C")


def gradients_of(session: Session) -> dict[str, Array]:
    """Reads the gradients after a run of a step whose optimizer is "none"."""
    states = call_with_engine(session, lambda engine: engine.model.states)
    names = [name for name in states if name.endswith(GRADIENT)]
    return {name.removesuffix(GRADIENT): read_state(session, name) for name in names}
