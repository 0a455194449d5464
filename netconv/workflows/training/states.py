"""Reads the weights and the gradients of a training step from the device."""

import numpy as np

from netconv.ir.types import Array
from netconv.runtime.session import Session, read_state, training_states
from netconv.workflows.training.optimizers import GRADIENT
from netconv.workflows.training.weights import in_source_layout


def read_weights(session: Session, name: str) -> Array:
    """Reads a state, in the source's layout."""
    array = read_state(session, [name])[name]
    return np.asarray(in_source_layout(array, training_states(session)[name]), order="C")


def gradients_of(session: Session) -> dict[str, Array]:
    """Reads the gradients after a run of a step whose optimizer is "none"."""
    names = [name for name in training_states(session) if name.endswith(GRADIENT)]
    return {name.removesuffix(GRADIENT): read_weights(session, name) for name in names}
