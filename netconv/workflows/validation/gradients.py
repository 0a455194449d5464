"""Compares a training step's loss and gradients with autograd's in float64."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from netconv.base.errors import NetconvError, abridged
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.torch_training import Autograd
from netconv.runtime.session import Session
from netconv.workflows.training.optimizers import GRADIENT
from netconv.workflows.training.states import gradients_of
from netconv.workflows.training.weights import in_source_layout

_TIMES_TORCH = 3
_TIMES_NOISE = 30  # for a gradient that is zero in theory, such as that of a bias before a BatchNorm
_MOST_FROM_FLIPS = 0.04  # the typical error that ReLUs near zero may explain


@dataclass(frozen=True)
class GradientError:
    name: str  # of the weight, or "loss"
    layer: str
    error: float | None  # the least over the inputs; None if it is not finite
    torch_error: float  # the largest of PyTorch's own float32
    passed: bool

    @property
    def is_noise(self) -> bool:
        return self.torch_error >= 1


class GradientCheck:
    """Gathers the errors of a step that updates nothing, one input at a time."""

    def __init__(self, step: Model, session: Session, autograd: Autograd, spec: str, fixed: Collection[str]) -> None:
        self._session = session
        self._autograd = autograd
        self._fixed = fixed
        self.layers = _layers_by_weight(step)
        self._parameters = _parameters(step, self.layers, autograd.weights, spec)
        self._trained = {name for name, _ in self._parameters.values()}
        if frozen := [repr(name) for name, (parameter, _) in self._parameters.items() if parameter in autograd.frozen]:
            raise NetconvError(
                f"--torch {spec} does not train {abridged(frozen)}, which an ONNX file cannot record. "
                "Give these names to --freeze."
            )
        # netconv's error and PyTorch's, on each input that gives something other than zeros on either side
        self._errors: dict[str, list[tuple[float, float]]] = {name: [] for name in ("", *self.layers)}
        self.untrained: list[str] = []  # the module's parameters that have a gradient, and are no weights of the step

    def add(self, inputs: Mapping[str, Array]) -> None:
        (loss,) = self._session.run(inputs).values()
        ours = gradients_of(self._session)
        (exact_loss, exact), (own_loss, own) = (
            self._autograd.gradients(inputs, self._trained, self._fixed, exact=is_exact) for is_exact in (True, False)
        )
        values = {"": (loss, np.array(own_loss), np.array(exact_loss))}
        for name, (parameter, is_transposed) in self._parameters.items():
            wanted = exact.get(parameter, np.zeros(()))
            values[name] = ours[name].T if is_transposed else ours[name], own.get(parameter, wanted), wanted
        for name, (mine, theirs, wanted) in values.items():
            if np.isfinite(wanted).all() and (mine.any() or wanted.any()):
                self._errors[name].append((distance(mine, wanted), distance(theirs, wanted)))
        self.untrained = self._autograd.untrained(exact, self._trained)

    @property
    def without_evidence(self) -> list[str]:
        """The weights whose gradient was zero, or not finite, on every input."""
        return [name for name in self.layers if not self._errors[name]]

    def errors(self, tolerance: float, *, strict: bool) -> list[GradientError]:
        """The error of the loss, and then that of each gradient."""
        return [
            _gradient_error(name or "loss", self.layers.get(name, "loss"), pairs or [(0, 0)], tolerance, strict)
            for name, pairs in self._errors.items()
        ]


def _layers_by_weight(step: Model) -> dict[str, str]:
    """The layer of each weight, in the order in which the gradients are computed."""
    weights = {
        own.output: name.removesuffix(GRADIENT) for name, own in step.training_states.items() if name.endswith(GRADIENT)
    }
    readers = {name: layer.name for layer in reversed(step.source_layers.values()) for name in layer.tensors}
    written = [(node, weights[t.name]) for node in step.graph.nodes for t in node.outputs if t.name in weights]
    return {name: step.source_layer(node) if name not in readers else readers[name] for node, name in written}


def _parameters(
    step: Model, names: Mapping[str, str], theirs: Mapping[str, Array], spec: str
) -> dict[str, tuple[str, bool]]:
    """Each weight's parameter, by its name or else by its values, and whether the exporter has transposed it."""
    matches = {}
    unmatched = []
    for name in names:
        own = step.training_states[name]
        assert own.initial is not None
        values = in_source_layout(own.initial, own)
        candidates = [name] if name in theirs else theirs
        found = (
            (n, is_transposed)
            for n in candidates
            for is_transposed in (False, True)
            if np.array_equal(theirs[n], values.T if is_transposed else values)
        )
        if parameter := next(found, None):
            matches[name] = parameter
        else:
            unmatched.append(repr(name))
    if unmatched:
        raise NetconvError(
            f"--torch {spec} has no parameters with the values of {abridged(unmatched)}. Give the exported weights "
            "with --weights. If those are no parameters, --freeze their layers."
        )
    return matches


def distance(values: Array, exact: Array) -> float:
    """The norm of the difference over the norm of the exact values. It is infinite where that is no number."""
    difference, size = (float(np.linalg.norm(np.ravel(array).astype(np.float64))) for array in (values - exact, exact))
    if difference == 0:
        return 0.0
    return difference / size if size and np.isfinite(difference) else np.inf


def _gradient_error(
    name: str, layer: str, pairs: Sequence[tuple[float, float]], tolerance: float, strict: bool
) -> GradientError:
    """Decides whether one gradient passes, from netconv's and PyTorch's error on each input.

    A ReLU near zero can flip in any float32 engine on some inputs, whereas a fault shows on most of them.
    """
    ours, theirs = zip(*pairs, strict=True)
    best, usual = tolerance, max(tolerance, _MOST_FROM_FLIPS)  # the limits of the least and the median error
    is_noise = max(theirs) >= 1
    if is_noise or not strict:
        factor = _TIMES_NOISE if is_noise else _TIMES_TORCH
        best = max(best, factor * max(theirs))
        usual = max(usual, factor * statistics.median_high(theirs))
    is_finite = bool(np.isfinite(min(ours)))
    passed = is_finite and min(ours) <= best and statistics.median_high(ours) <= usual
    return GradientError(name, layer, min(ours) if is_finite else None, min(max(theirs), 1e30), passed)
