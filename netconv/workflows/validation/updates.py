"""Checks what a training step does to its weights: against `torch.optim`, and a saved step against a new one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.torch_training import updater
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.session import Session
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.training.optimizers import rate_of
from netconv.workflows.training.states import gradients_of, read_weights
from netconv.workflows.training.weights import in_source_layout
from netconv.workflows.validation.gradients import distance

_STEPS = 2  # the second is the first that reads the optimizer's moments
# The two sides may flip a ReLU near zero, or the sign of a gradient that is nearly zero, which Adam magnifies.
_LEAST_TOLERANCE = 0.03


@dataclass(frozen=True)
class StateError:
    name: str  # of a state, or "loss"
    error: float | None  # the largest over the steps, relative to the change that was due; None if it is not finite
    passed: bool


def check_updates(
    step: Session,
    for_gradients: Session,
    options: ConvertOptions,
    weights: Collection[str],
    inputs: Mapping[str, Array],
    tolerance: float,
) -> list[StateError]:
    """Compares the updates with those that `torch.optim` makes from netconv's gradients, which are checked already."""
    _start(step)
    before = {name: read_weights(step, name) for name in weights}
    update = updater(before, options, rate_of(options))
    errors = dict.fromkeys(weights, 0.0)
    for _ in range(_STEPS):
        state = step.state()
        for_gradients.run({**inputs, **{name: state[name] for name in for_gradients.state() if name in state}})
        expected = update(before, gradients_of(for_gradients))
        step.run(inputs)
        after = {name: read_weights(step, name) for name in weights}
        errors = {n: max(errors[n], _error_of_change(before[n], after[n], expected[n])) for n in weights}
        before = after
    return _state_errors(errors, max(tolerance, _LEAST_TOLERANCE))


def check_saved_step(
    saved: tuple[Model, Session],
    new: tuple[Model, Session],
    noisy: Collection[str],
    inputs: Mapping[str, Array],
    tolerance: float,
) -> list[StateError]:
    """Compares a saved step with a new one, starting both from the same state each time.

    The `noisy` weights are left out, since their changes are only rounding errors.
    """
    (saved_model, ours), (new_model, theirs) = saved, new
    errors = {
        name: _initial_error(saved_model, new_model, name)
        for name in new_model.training_states | saved_model.training_states
    }
    if not all(error <= tolerance for error in errors.values()):
        return _state_errors(errors, tolerance)
    names = [name for name in errors if not any(name == own or name.startswith(f"{own} (") for own in noisy)]
    loss = 0.0
    _start(ours)
    for _ in range(_STEPS):
        before = ours.state()
        (our_loss,), (their_loss,) = ours.run(inputs).values(), theirs.run({**inputs, **before}).values()
        loss = max(loss, distance(our_loss, their_loss))
        after, expected = ours.state(), theirs.state()
        errors |= {n: max(errors[n], _error_of_change(before[n], after[n], expected[n])) for n in names}
    return _state_errors({"loss": loss}, tolerance) + _state_errors(errors, max(tolerance, _LEAST_TOLERANCE))


def _start(session: Session) -> None:
    with inspecting(session) as inspector:
        inspector.start_training_states()


def _initial_error(saved: Model, new: Model, name: str) -> float:
    if name not in saved.training_states or name not in new.training_states:
        return np.inf
    ours, theirs = (
        np.zeros(()) if own.initial is None else in_source_layout(own.initial, own)
        for own in (saved.training_states[name], new.training_states[name])
    )
    return distance(ours, theirs) if ours.shape == theirs.shape else np.inf


def _error_of_change(before: Array, after: Array, expected: Array) -> float:
    """The relative error of an update, without the part that float32 cannot represent."""
    change, error = expected - before, after - expected
    return distance(change + np.sign(error) * np.maximum(np.abs(error) - np.spacing(np.abs(after)), 0), change)


def _state_errors(errors: Mapping[str, float], tolerance: float) -> list[StateError]:
    return [
        StateError(name, error if np.isfinite(error) else None, error <= tolerance) for name, error in errors.items()
    ]
