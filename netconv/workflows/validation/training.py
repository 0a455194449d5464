"""Validates a training step: its gradients, its update and, if it was saved, the file itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from netconv.base.errors import NetconvError, abridged
from netconv.data.inputs import InputRequest
from netconv.formats.training_metadata import FIXED_WEIGHTS, recorded
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.torch_training import Autograd
from netconv.runtime.session import Session
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.conversion.trainable import for_any_batch, open_trainable
from netconv.workflows.conversion.training_steps import saved_step, step_from, step_inputs
from netconv.workflows.conversion.workflow import recorded_options
from netconv.workflows.training.drops import without_drops
from netconv.workflows.validation.comparator import ComparisonSettings
from netconv.workflows.validation.evidence import jittered
from netconv.workflows.validation.gradients import GradientCheck, GradientError
from netconv.workflows.validation.results import Explanation, Ran, Verdict
from netconv.workflows.validation.subject import ran_in
from netconv.workflows.validation.tolerances import DEFAULT_TOLERANCES
from netconv.workflows.validation.updates import StateError, check_saved_step, check_updates

_MOST_INPUTS = 8
_JITTER = 1e-3  # of the values in a file, so that each further input has other ReLUs near zero
_FLIPS = Explanation("relu-near-zero", "Some gradients differ on the first input, but agree on most others.")
_ROUNDING = Explanation("pytorch-rounding", "Some errors exceed the tolerance, but PyTorch's own are about as large.")


@dataclass(frozen=True)
class TrainingValidation(Verdict):
    tolerance: float
    inputs: int
    loss: GradientError
    gradients: list[GradientError]  # in the order of the backward pass
    first_divergent: str | None
    torch: str  # what it was compared with
    updates: list[StateError]  # against torch.optim
    saved_step: list[StateError]  # against a step that is made anew from the source
    ran: Ran
    strict: bool
    explanations: list[Explanation]
    missing_evidence: str | None  # why it fails, though nothing differs
    without_gradient: list[str]  # the weights that had none but zeros, on both sides and every input


def validate_training(
    origin: Path | Model,
    given: ConvertOptions | None,
    open_session: Callable[[Model], Session],
    request: InputRequest,
    settings: ComparisonSettings,
) -> TrainingValidation:
    assert settings.torch is not None
    spec = settings.torch.spec
    given = given or ConvertOptions()
    tolerance = DEFAULT_TOLERANCES["fp32"] if settings.tolerance is None else settings.tolerance
    if saved := saved_step(origin, given):
        source, options = open_trainable(recorded_source(saved))[0], recorded_options(saved)
    else:
        source, options = open_trainable(origin)
        options = for_any_batch(source, options).extended_by(given)
    undropped = without_drops(source)
    step = step_from(undropped, options.model_copy(update={"optimizer": "none", "momentum": 0.0}), request)
    session = open_session(step)
    fixed = [name for name in recorded(source.metadata, FIXED_WEIGHTS) if name not in step.training_states]
    check = GradientCheck(step, session, Autograd(settings.torch.called_as(source), options), spec, fixed)
    tried = []
    has_differed = False
    for inputs in _inputs(step, request):
        check.add(inputs)
        tried.append(inputs)
        if check.untrained and not options.freeze:
            raise NetconvError(
                f"--torch {spec} also trains {abridged(map(repr, check.untrained))}. If the exporter has folded or "
                "merged them, export with do_constant_folding=False, or optimize=False. Otherwise --unfreeze them."
            )
        errors = check.errors(tolerance, strict=settings.strict)
        wrong = next((each.layer for each in errors if not each.passed), None)
        has_differed |= wrong is not None
        # Further inputs can clear a mismatch, or show a gradient that has been zero so far.
        if (wrong and settings.strict) or (not wrong and not check.without_evidence):
            break
    idle = check.without_evidence
    updates = []
    of_saved = []
    noisy = {each.name for each in errors if each.is_noise}.union(idle)
    if wrong is None and options.optimizer != "none" and (weights := [n for n in check.layers if n not in noisy]):
        updating = open_session(step_from(undropped, options, request))
        updates = check_updates(updating, session, options, weights, tried[-1], tolerance)
    if wrong is None and saved:
        new = step_from(source, options, request)
        sides = (saved, open_session(saved)), (new, open_session(new))
        of_saved = check_saved_step(*sides, noisy, tried[-1], tolerance)
    lacking = _lack_of_evidence(check, noisy) if wrong is None else None
    passed = not wrong and not lacking and all(each.passed for each in (*updates, *of_saved))
    return TrainingValidation(
        passed=passed,
        tolerance=tolerance,
        inputs=len(tried),
        loss=errors[0],
        gradients=errors[1:],
        first_divergent=wrong,
        torch=spec,
        updates=updates,
        saved_step=of_saved,
        ran=ran_in(session, settings.label),
        strict=settings.strict,
        explanations=_explanations(errors, tolerance, has_differed) if passed else [],
        missing_evidence=lacking,
        without_gradient=idle,
    )


def _inputs(step: Model, request: InputRequest) -> Iterator[dict[str, Array]]:
    for number in range(_MOST_INPUTS):
        inputs = step_inputs(step, replace(request, seed=request.seed + number))
        yield jittered(inputs, _JITTER, number) if number and request.is_given else inputs


def _lack_of_evidence(check: GradientCheck, noisy: set[str]) -> str | None:
    if not noisy >= check.layers.keys():
        return None
    return "Every gradient is zero, noise or not finite, so agreement proves nothing. Give other data with --input."


def _explanations(errors: Sequence[GradientError], tolerance: float, has_differed: bool) -> list[Explanation]:
    is_beyond = any((each.error or 0) > tolerance for each in errors)
    return [explanation for explanation, holds in ((_FLIPS, has_differed), (_ROUNDING, is_beyond)) if holds]
