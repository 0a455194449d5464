"""Compares a training step's loss and gradients with autograd's in float64."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from netconv.conversion.options import ConvertOptions
from netconv.conversion.original import recorded_source
from netconv.conversion.workflow import is_converted, recorded_options
from netconv.data.inputs import InputRequest
from netconv.display.blocks import Blocks
from netconv.display.validation import training_blocks
from netconv.formats.native.pair import load
from netconv.model.errors import NetconvError, abridged
from netconv.model.graph import Model
from netconv.model.types import Array
from netconv.peers.pytorch import TorchModel
from netconv.peers.torch_training import Autograd
from netconv.runtime.session import Session
from netconv.training.objectives import GRADIENT
from netconv.training.opening import open_step, step_inputs
from netconv.training.trainer import gradients_of
from netconv.validation.metrics import DEFAULT_TOLERANCES
from netconv.validation.results import Verdict

_MOST_INPUTS = 8
_JITTER = 1e-3  # of the values in a file, so that each further input has other ReLUs near zero
_TIMES_TORCH = 3
_TIMES_NOISE = 30  # for a gradient that is zero in theory, such as that of a bias before a BatchNorm


@dataclass(frozen=True)
class GradientError:
    name: str  # of the weight, or "loss"
    layer: str
    error: float | None  # the least over the inputs; None if it is not finite
    torch_error: float  # the largest of PyTorch's own float32
    passed: bool


@dataclass(frozen=True, repr=False)
class TrainingValidation(Verdict):
    tolerance: float
    inputs: int
    loss: GradientError
    gradients: list[GradientError]  # in the order of the backward pass
    first_divergent: str | None
    torch: str  # what it was compared with

    def _blocks(self) -> Blocks:
        return training_blocks(self)


def validate_training(
    origin: Path | Model,
    options: ConvertOptions | None,
    open_session: Callable[[Model], Session],
    request: InputRequest,
    torch: TorchModel,
    tolerance: float | None,
) -> TrainingValidation:
    path, options = origin, options or ConvertOptions()
    if isinstance(path, Model) or is_converted(path):
        model = path if isinstance(path, Model) else load(path)
        options, path = recorded_options(model).extended_by(options), recorded_source(model)
    step = open_step(path, options.model_copy(update={"optimizer": "none", "momentum": 0.0}), request, drops=False)
    tolerance = DEFAULT_TOLERANCES["fp32"] if tolerance is None else tolerance
    session, autograd = open_session(step), Autograd(torch, options)
    layers = _layers_by_weight(step)
    twins = _twins(step, layers, autograd.weights, torch.spec)
    errors: dict[str, list[tuple[float, float]]] = {name: [] for name in ("", *layers)}
    for inputs in _inputs(step, request):
        (loss,), ours = session.run(inputs).values(), gradients_of(session)
        (exact_loss, exact), (own_loss, own) = (
            autograd.gradients(inputs, {name for name, _ in twins.values()}, exact=is_exact)
            for is_exact in (True, False)
        )
        errors[""].append((_distance(loss, np.array(exact_loss)), _distance(np.array(own_loss), np.array(exact_loss))))
        for name, (twin, is_turned) in twins.items():
            wanted = exact.get(twin, np.zeros(()))
            errors[name].append(
                (_distance(ours[name].T if is_turned else ours[name], wanted), _distance(own.get(twin, wanted), wanted))
            )
        if not options.freeze and (left := autograd.untrained(exact, {name for name, _ in twins.values()})):
            raise NetconvError(
                f"--torch {torch.spec} also trains {abridged(map(repr, left))}, which the exporter has folded or "
                "merged. Export with do_constant_folding=False, or optimize=False."
            )
        first, *rest = (_judged(n or "loss", layers.get(n, "loss"), pairs, tolerance) for n, pairs in errors.items())
        if (wrong := next((each.layer for each in (first, *rest) if not each.passed), None)) is None:
            break
    return TrainingValidation(wrong is None, tolerance, len(errors[""]), first, rest, wrong, torch.spec)


def _inputs(step: Model, request: InputRequest) -> Iterator[dict[str, Array]]:
    for turn in range(_MOST_INPUTS):
        inputs = step_inputs(step, replace(request, seed=request.seed + turn))
        for name, x in inputs.items():
            if turn and request.is_given and x.dtype.kind == "f":
                inputs[name] = np.asarray(x * np.random.default_rng(turn).normal(1, _JITTER, x.shape), x.dtype)
        yield inputs


def _layers_by_weight(step: Model) -> dict[str, str]:
    """In the order in which their gradients are computed."""
    weights = {own.output: name.removesuffix(GRADIENT) for name, own in step.states.items() if name.endswith(GRADIENT)}
    readers = {name: layer.name for layer in reversed(step.source_layers.values()) for name in layer.tensors}
    written = [(node, weights[t.name]) for node in step.graph.nodes for t in node.outputs if t.name in weights]
    return {name: step.source_layer(node) if name not in readers else readers[name] for node, name in written}


def _twins(
    step: Model, names: Mapping[str, str], theirs: Mapping[str, Array], spec: str
) -> dict[str, tuple[str, bool]]:
    """Each weight's parameter, by its name or else by its values, and whether the exporter has transposed it."""
    twins, unmatched = {}, []
    for name in names:
        own = step.states[name]
        assert own.initial is not None
        values = own.initial.transpose(np.argsort(own.axes)) if own.axes else own.initial
        candidates = [name] if name in theirs else theirs
        found = (
            (n, turns)
            for n in candidates
            for turns in (False, True)
            if np.array_equal(theirs[n], values.T if turns else values)
        )
        if twin := next(found, None):
            twins[name] = twin
        else:
            unmatched.append(repr(name))
    if unmatched:
        raise NetconvError(
            f"--torch {spec} has no parameters with the values of {abridged(unmatched)}. Give the exported weights "
            "with --weights. If those are no parameters, --freeze their layers."
        )
    return twins


def _distance(values: Array, exact: Array) -> float:
    difference, size = (float(np.linalg.norm(array.ravel())) for array in (values - exact, exact))
    return difference and (difference / size if size else np.inf)


def _judged(name: str, layer: str, pairs: list[tuple[float, float]], tolerance: float) -> GradientError:
    """A ReLU near zero flips in any float32 engine, now in one and now in the other. A fault shows on every input."""
    ours = min(np.inf if np.isnan(error) else error for error, _ in pairs)
    theirs = max(error for _, error in pairs)
    allowed = max(tolerance, theirs * (_TIMES_TORCH if theirs < 1 else _TIMES_NOISE))
    is_finite = bool(np.isfinite(ours))
    return GradientError(name, layer, ours if is_finite else None, min(theirs, 1e30), is_finite and ours <= allowed)
