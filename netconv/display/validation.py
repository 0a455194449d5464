"""What `validate` prints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from netconv.display.blocks import Blocks, Line, Notice, Table

if TYPE_CHECKING:
    from netconv.validation.blame import Blame
    from netconv.validation.gradients import TrainingValidation
    from netconv.validation.metrics import Comparison
    from netconv.validation.quantized import Rounding
    from netconv.validation.results import Accuracy, FolderResult, Validation

_WORST_GRADIENTS = 5


def validation_blocks(result: "Validation") -> Blocks:
    if result.folder:
        yield from _folder(result.folder, result.accuracy)
    if result.layers is not None:
        yield from _layers(result)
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
        yield from _comparisons("The reference with its long sums in float64, against itself:", sensitivity.outputs)
        worst = sensitivity.worst_layer
        yield Line(
            "Rounding alone moves this model's outputs that far, so it is judged by its layers. Fed the reference's "
            f"inputs, each agrees. The largest error is {_number(worst.isolated.max_error or 0)}, in {worst.name!r}."
        )
    if result.rounding:
        yield from _rounding(result.rounding, result.passed)
    for text in result.notices:
        yield Notice(f"Notice: {text}")
    if result.first_overflow is not None:
        yield Line(f"The first layer that overflows half precision is {result.first_overflow!r}.")
    if result.diagnosis:
        yield Line(result.diagnosis.explanation)
    elif result.first_divergent is not None and not result.sensitivity:
        yield Line(
            f"Layer {result.first_divergent!r} is the first to diverge, though the outputs agree with the source."
        )
    if result.blame:
        yield from _blame(result.blame, for_accuracy=bool(result.accuracy and result.accuracy.is_lower))
    verdict = "FAIL" if not result.passed else "PASS by layer," if result.sensitivity or result.rounding else "PASS"
    yield Line(f"{verdict} at a tolerance of {result.tolerance:g}.")


def _number(value: float | None, form: str = ".1e") -> str:
    return "" if value is None else format(value, form)


def _folder(folder: "FolderResult", accuracy: "Accuracy | None") -> Blocks:
    yield Line(f"{folder.files - folder.failed:,} of {folder.files:,} files agree.")
    if folder.top1_agreement is not None:
        yield Line(f"The top class is the reference's for {folder.top1_agreement:.2%} of the items.")
    if accuracy:
        sides = (
            ("netconv", accuracy.top1, accuracy.top5),
            ("reference", accuracy.reference_top1, accuracy.reference_top5),
        )
        rows = ([name, f"{top1:.2%}", f"{top5:.2%}"] for name, top1, top5 in sides)
        yield Table([f"accuracy on {accuracy.items:,} items", "top-1>", "top-5>"], rows)
    yield Line(f"The worst file is {folder.worst_file}. The rest is about that one.")


def _layers(result: "Validation") -> Blocks:
    yield Table(
        ["layer", "type", "error so far>", "error alone>", "result"],
        (
            [
                *(layer.name, layer.type, _number(layer.cumulative.max_error), _number(layer.isolated.max_error)),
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
    yield Line("The model is quantized, and sound engines round ties differently. So it is judged by its layers.")
    if passed:
        yield Line(
            f"Fed the reference's inputs, each of {rounding.layers} agrees as far as rounding allows. "
            f"At most {rounding.differing_share:.2%} of a layer's codes differ."
        )
    if rounding.outputs:
        yield Line("Distance from the same graph without rounding:")
        rows = (
            [d.name, _number(d.ours), _number(d.reference), "ok" if d.passed else "too far"] for d in rounding.outputs
        )
        yield Table(["output", "netconv>", "reference>", "result"], rows)


def _blame(blame: "Blame", *, for_accuracy: bool) -> Blocks:
    if blame.command is None:
        state = "the accuracy is lower" if for_accuracy else "the outputs differ"
        yield Line(f"No rewrite is at fault: {state} with all of them off.")
        return
    if blame.rewrites:
        yield Line(f"After {blame.trials} trial runs, these rewrites are at fault:")
        for rewrite in blame.rewrites:
            yield Line(f"  {rewrite['pass']} on {rewrite['layer']}")
    outcome = "has the reference's top-1 accuracy" if for_accuracy else "agrees"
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
                *map(_number, (comparison.max_error, comparison.mean_error, comparison.channel_error)),
                _number(comparison.cosine, ".6f"),
                _number(comparison.top1_agreement, ".0%"),
                comparison.problem or "ok",
            ]
            for comparison in comparisons
        ),
    )


def training_blocks(result: "TrainingValidation", *, shows_all: bool = False) -> Blocks:
    meaningful = (each for each in result.gradients if each.torch_error < 1)
    worst = sorted(meaningful, key=lambda each: -(each.error or 0))[:_WORST_GRADIENTS]
    shown = [each for each in result.gradients if shows_all or each in worst or not each.passed]
    count = f"{len(shown)} of {len(result.gradients)} gradients"
    yield Line(f"Against {result.torch} in float64, on {result.inputs} input{'s' * (result.inputs > 1)}, {count}:")
    rows = (
        [each.name, _number(each.error), _number(each.torch_error), "ok" if each.passed else "differs"]
        for each in (result.loss, *shown)
    )
    yield Table(["weight", "error>", "PyTorch's own>", "result"], rows)
    if result.first_divergent:
        yield Line(f"Layer {result.first_divergent!r} is the first to differ, going back from the loss.")
    verdict = "PASS" if result.passed else "FAIL"
    yield Line(f"{verdict} at a tolerance of {result.tolerance:g}, or 3 times PyTorch's error.")
