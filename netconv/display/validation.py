"""What `validate` prints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from netconv.base.errors import abridged
from netconv.display.blocks import Blocks, Line, Notice, Table, Wrapped

if TYPE_CHECKING:
    from netconv.workflows.validation.blame import Blame
    from netconv.workflows.validation.metrics import Comparison
    from netconv.workflows.validation.quantized import Rounding
    from netconv.workflows.validation.results import AccuracyDrop, FolderResult, Goal, Validation
    from netconv.workflows.validation.training import TrainingValidation
    from netconv.workflows.validation.updates import StateError

_WORST_GRADIENTS = 5
_BY_LAYER = ("sensitive-model", "quantized-rounding", "extreme-input", "weak-outputs")
# What a model is like that meets each goal of --blame, and what is seen in one that does not.
_GOALS = {
    "agreement": ("agrees", "the outputs differ"),
    "accuracy": ("has the reference's top-1 accuracy, within the sample's noise", "the accuracy is lower"),
    "budget": ("keeps the budget", "the model fails"),
}


def validation_blocks(result: "Validation") -> Blocks:
    folder = result.folder
    if folder:
        yield from _folder(result, folder)
    if not folder or result.applies_tolerance or folder.failed or result.layers is not None:
        if folder:
            yield Line(f"The worst file is {folder.worst_file}. The rest is about that one.")
        yield from _figures(result)
    yield from _conclusions(result)
    yield Line(_verdict(result))


def _figures(result: "Validation") -> Blocks:
    if result.layers is not None:
        yield from _layers(result)
    if len(result.inputs) > 1:
        yield Line(f"The first input showed too little, so others were tried: {'; '.join(result.inputs[1:])}.")
        if not result.passed and not result.missing_evidence:
            yield Line("The figures are about the last of them.")
    for reference in result.references:
        yield from _comparisons(f"Against {reference.model} ({reference.engine}):", reference.outputs)
    if substitution := result.substitution:
        yield from _comparisons(
            f"Effect of replacing ReLU6 in {len(substitution.layers)} layers, alone:", substitution.effect
        )
        yield from _comparisons(
            "Numerical error, against the source with the same replacement:", substitution.numerical
        )
    if sensitivity := result.sensitivity:
        yield from _comparisons("The reference with other rounding, against itself:", sensitivity.outputs)
        worst = sensitivity.worst_layer
        yield Line(
            "Rounding alone moves this model's outputs that far, so its layers are compared. Fed the reference's "
            f"inputs, each agrees. The largest error is {_number(worst.isolated.distance)}, in {worst.name!r}."
        )
    if result.rounding:
        yield from _rounding(result.rounding, result.passed)


def _conclusions(result: "Validation") -> Blocks:
    for text in result.notices:
        yield Notice(f"Notice: {text}")
    for explanation in result.explanations:
        if explanation.kind in ("extreme-input", "weak-outputs"):
            yield Line(explanation.text)
    if widened := result.ran.widened:
        yield Line(f"Half precision could not hold {abridged(map(repr, widened))}, which ran in float32.")
    if result.missing_evidence:
        yield Line(result.missing_evidence)
    elif result.diagnosis:
        yield Line(result.diagnosis.explanation)
    elif result.first_divergent is not None and not result.sensitivity:
        yield Line(
            f"Layer {result.first_divergent!r} is the first to diverge, though the outputs agree with the source."
        )
    if result.blame_note:
        yield Line(result.blame_note)
    if result.blame and result.blame_goal:
        yield from _blame(result.blame, result.blame_goal)
    if result.ran.engine != "netconv":
        yield Line(f"netconv's runtime did not run the model. This is about {result.ran.model} in ONNX Runtime.")


def _verdict(result: "Validation") -> str:
    verdict = "FAIL"
    if result.passed:
        is_by_layer = any(explanation.kind in _BY_LAYER for explanation in result.explanations)
        verdict = "PASS by layer," if is_by_layer else "PASS"
    limits = []
    if result.drop and result.drop.max_drop is not None:
        limits.append(f"a largest drop of {_budget(result.drop.max_drop)}")
    if result.applies_tolerance:
        limits.append(f"a {'strict ' if result.strict else ''}tolerance of {result.tolerance:g}")
    return f"{verdict} at {' and '.join(limits)}."


def _budget(points: float) -> str:
    return "1 point" if points == 1 else f"{points:g} points"


def _number(value: float | None, form: str = ".1e") -> str:
    return "" if value is None else format(value, form)


def _folder(result: "Validation", folder: "FolderResult") -> Blocks:
    """A model that is meant to differ gets its classes first, and any other the count of files that agree."""
    if result.lossy or not result.applies_tolerance:
        yield from _classes(result, folder)
        yield from _files(result, folder)
    else:
        yield from _files(result, folder)
        yield from _classes(result, folder)


def _files(result: "Validation", folder: "FolderResult") -> Blocks:
    if folder.not_finite:
        yield Line(
            f"For {folder.not_finite:,} of {folder.files:,} files, the outputs differ from the reference's in where "
            "they have NaN or infinity. That fails at any budget."
        )
    if not result.applies_tolerance:
        return
    if result.lossy and folder.failed:
        yield Line(f"{folder.failed:,} of {folder.files:,} files differ by more than {result.tolerance:g}.")
    else:
        yield Line(f"{folder.files - folder.failed:,} of {folder.files:,} files agree.")
    if folder.explained:
        yield Line(f"For {folder.explained:,} of those that agree, that rests on an explanation of a mismatch.")
    if folder.unexamined and not result.lossy:
        yield Line(
            f"For {folder.unexamined:,} of the others, no explanation was sought, since some had failed already."
        )
    if folder.advice:
        yield Wrapped(folder.advice, indent="")


def _classes(result: "Validation", folder: "FolderResult") -> Blocks:
    drop = result.drop
    is_detailed = bool(result.lossy or (drop and (drop.max_drop is not None or drop.lost or drop.gained)))
    if (share := folder.top1_agreement) is not None:
        if is_detailed:
            same = round(share * folder.items)
            yield Line(f"The top class is the reference's for {same:,} of {folder.items:,} items ({share:.2%}).")
        else:
            yield Line(f"The top class is the reference's for {share:.2%} of the items.")
    if accuracy := result.accuracy:
        sides = (
            ("netconv", accuracy.top1, accuracy.top5),
            ("reference", accuracy.reference_top1, accuracy.reference_top5),
        )
        rows = ([name, f"{top1:.2%}", f"{top5:.2%}"] for name, top1, top5 in sides)
        yield Table([f"accuracy on {accuracy.items:,} items", "top-1>", "top-5>"], rows)
    if drop and is_detailed:
        yield from _drop(drop)
    if folder.divergence is not None and is_detailed:
        yield Line(f"The mean KL divergence from the reference is {folder.divergence:.3g}.")


def _drop(drop: "AccuracyDrop") -> Blocks:
    yield Line(
        f"The drop in top-1 is {drop.points:.2f} points, with a 95% interval of {drop.low:.2f} to {drop.high:.2f}."
    )
    if drop.lost or drop.gained:
        noise = " That is within the sample's noise." if drop.is_noise else ""
        yield Line(f"The reference alone gets {drop.lost:,} right, and the model alone {drop.gained:,}.{noise}")
    if drop.max_drop is not None and drop.is_undecided:
        yield Line(f"The sample is too small to tell whether the true drop is within {_budget(drop.max_drop)}.")


def _layers(result: "Validation") -> Blocks:
    yield Table(
        ["layer", "type", "error so far>", "error alone>", "result"],
        (
            [
                *(layer.name, layer.type, _number(layer.cumulative.robust_error), _number(layer.isolated.robust_error)),
                layer.isolated.problem or ("ok" if layer.cumulative.passed else "inherits its error"),
            ]
            for layer in result.layers or ()
        ),
    )
    if result.relu6:
        yield Line("What the replaced ReLU6 layers get, on this input:")
        rows = (
            [clipping.name, f"{100 * clipping.share_above_6:.3g}%", f"{clipping.largest:.2f}"]
            for clipping in result.relu6
        )
        yield Table(["layer", "above 6>", "largest>"], rows)


def _rounding(rounding: "Rounding", passed: bool) -> Blocks:
    yield Line("The model is quantized, and correct engines can round ties differently. So its layers are compared.")
    if passed:
        yield Line(
            f"Fed the reference's inputs, each of {rounding.layers} agrees as far as rounding allows. "
            f"At most {rounding.differing_share:.2%} of a layer's values differ."
        )
    if rounding.outputs:
        yield Line("Distance from the same graph without rounding:")
        rows = (
            [d.name, _number(d.ours), _number(d.reference), "ok" if d.passed else "too far"] for d in rounding.outputs
        )
        yield Table(["output", "netconv>", "reference>", "result"], rows)


def _blame(blame: "Blame", goal: "Goal") -> Blocks:
    outcome, state = _GOALS[goal]
    if blame.command is None:
        yield Line(f"No rewrite is at fault: {state} with all of them off.")
        return
    if blame.rewrites:
        yield Line(f"After {blame.trials} trial runs, these rewrites are at fault:")
        for rewrite in blame.rewrites:
            yield Line(f"  {rewrite['pass']} on {rewrite['layer']}")
    yield Line(
        f"This gives a model that {outcome}:" if blame.rewrites else "The source agrees if it is converted again:"
    )
    yield Line(blame.command)


def _comparisons(title: str, comparisons: Sequence["Comparison"]) -> Blocks:
    yield Line(title)
    yield Table(
        ["output", "max error>", "mean error>", "worst channel>", "cosine>", "top-1>", "result"],
        (
            [
                comparison.name,
                *map(_number, (comparison.robust_error, comparison.mean_error, comparison.channel_error)),
                _number(comparison.cosine, ".6f"),
                _number(comparison.top1_agreement, ".0%"),
                comparison.problem or "ok",
            ]
            for comparison in comparisons
        ),
    )


def training_blocks(result: "TrainingValidation", *, shows_all: bool = False) -> Blocks:
    meaningful = (each for each in result.gradients if not each.is_noise)
    worst = sorted(meaningful, key=lambda each: -(each.error or 0))[:_WORST_GRADIENTS]
    shown = [each for each in result.gradients if shows_all or each in worst or not each.passed]
    count = f"{len(shown)} of {len(result.gradients)} gradients"
    inputs = f"{result.inputs} inputs" if result.inputs > 1 else f"{result.inputs} input"
    yield Line(f"Against {result.torch} in float64, on {inputs}, {count}:")
    rows = (
        [each.name, _number(each.error), _number(each.torch_error), "ok" if each.passed else "differs"]
        for each in (result.loss, *shown)
    )
    yield Table(["weight", "error>", "PyTorch's own>", "result"], rows)
    if result.first_divergent:
        yield Line(f"Layer {result.first_divergent!r} is the first to differ, going back from the loss.")
    yield from _states("The updates", "torch.optim's", result.updates)
    yield from _states("The saved step's results", "those of a step made anew from its source", result.saved_step)
    if result.missing_evidence:
        yield Line(result.missing_evidence)
    elif idle := result.without_gradient:
        yield Notice(f"Notice: The gradients of {abridged(map(repr, idle), 3)} were zero, and so prove nothing.")
    verdict = "PASS" if result.passed else "FAIL"
    if result.strict:
        yield Line(f"{verdict} at a strict tolerance of {result.tolerance:g}.")
    else:
        yield Line(f"{verdict} at a tolerance of {result.tolerance:g}, or 3 times PyTorch's error.")


def _states(subject: str, reference: str, errors: Sequence["StateError"]) -> Blocks:
    if wrong := [each for each in errors if not each.passed]:
        yield Line(f"{subject} differ from {reference}:")
        yield Table(["state", "error>"], ([each.name, _number(each.error)] for each in wrong))
    elif errors:
        yield Line(f"{subject} agree with {reference}.")
