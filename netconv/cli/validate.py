from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from netconv.cli import common
from netconv.cli.input_flags import InputFlags
from netconv.cli.output import notice, print_json, print_table, say
from netconv.cli.runtime_flags import RuntimeFlags
from netconv.cli.training_flags import TrainingFlags, require_train
from netconv.cli.validate_training import validate_step
from netconv.model.errors import NetconvError

if TYPE_CHECKING:
    from netconv.validation.blame import Blame
    from netconv.validation.metrics import Comparison
    from netconv.validation.quantized import Rounding
    from netconv.validation.results import Validation


def validate(
    path: common.ModelFile,
    *,
    torch: common.Torch = None,
    weights: common.Weights = None,
    onnx: common.Onnx = None,
    request: InputFlags,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The largest relative error. Default: 1e-3, or 3e-2 in fp16.")
    ] = None,
    per_layer: Annotated[
        bool, typer.Option("--per-layer", help="Compare every layer too, and say which stage is at fault.")
    ] = False,
    blame: Annotated[
        bool, typer.Option("--blame", help="Find the rewrites at fault, and the flags against them.")
    ] = False,
    training: TrainingFlags,
    runtime: RuntimeFlags,
    as_json: common.Json = False,
) -> None:
    """Compare a model's outputs with PyTorch's, or with its ONNX source's. Exits 1 if they disagree."""
    from netconv.conversion.workflow import is_converted, open_model
    from netconv.runtime.support import why_it_cannot_run
    from netconv.validation import workflow

    require_train(training)
    module = common.torch_model(torch, weights)
    if training or (model := open_model(path)).states:
        if not module or onnx or blame:
            raise NetconvError(
                "A training step is compared with autograd. Give --torch, and neither --onnx nor --blame."
            )
        validate_step(path, training, runtime, request, module, tolerance, shows_all=per_layer, as_json=as_json)
        return
    if not is_converted(path) and not per_layer and not blame and (problem := why_it_cannot_run(model)):
        export = path if onnx or torch else None
        notice(f"Notice: {problem}\nSo ONNX Runtime runs {export or 'the optimized graph'} instead.")
        result = workflow.validate_export(model, export, request, tolerance=tolerance, torch=module, onnx=onnx)
    else:
        result = workflow.validate(
            model,
            runtime.having(seed=request.seed).open,
            request,
            tolerance=tolerance,
            torch=module,
            onnx=onnx,
            per_layer=per_layer,
            blame_into=(path if is_converted(path) else path.with_suffix(".json")) if blame else None,
        )
    if as_json:
        print_json(asdict(result))
    else:
        print_validation(result)
    if not result.passed:
        raise typer.Exit(1)


def print_validation(result: "Validation") -> None:
    if result.layers is not None:
        _print_layers(result)
    for reference in result.references:
        _print_comparisons(f"Against {reference.model} ({reference.engine}):", reference.outputs)
    if substitution := result.substitution:
        _print_comparisons(
            f"Effect of replacing ReLU6 in {len(substitution.layers)} layers, alone:", substitution.effect
        )
        _print_comparisons("Numerical error, against the source with the same replacement:", substitution.numerical)
    if sensitivity := result.sensitivity:
        _print_comparisons("The reference with its long sums in float64, against itself:", sensitivity.outputs)
        worst = sensitivity.worst_layer
        say(
            "Rounding alone moves this model's outputs that far, so it is judged by its layers. Fed the reference's "
            f"inputs, each agrees. The largest error is {_number(worst.isolated.max_error or 0)}, in {worst.name!r}."
        )
    if result.rounding:
        _print_rounding(result.rounding, result.passed)
    for text in result.notices:
        notice(f"Notice: {text}")
    if result.first_overflow is not None:
        say(f"The first layer that overflows half precision is {result.first_overflow!r}.")
    if result.diagnosis:
        say(result.diagnosis.explanation)
    elif result.first_divergent is not None and not result.sensitivity:
        say(f"Layer {result.first_divergent!r} is the first to diverge, though the outputs agree with the source.")
    if result.blame:
        _print_blame(result.blame)
    verdict = "FAIL" if not result.passed else "PASS by layer," if result.sensitivity or result.rounding else "PASS"
    say(f"{verdict} at a tolerance of {result.tolerance:g}.")


def _number(value: float | None, form: str = ".1e") -> str:
    return "" if value is None else format(value, form)


def _print_layers(result: "Validation") -> None:
    print_table(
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
        say("What the replaced ReLU6 layers get, on this input:")
        rows = (
            [clipping.name, f"{100 * clipping.share_above_6:.3g}%", f"{clipping.largest:.2f}"]
            for clipping in result.relu6
        )
        print_table(["layer", "above 6>", "largest>"], rows)


def _print_rounding(rounding: "Rounding", passed: bool) -> None:
    say("The model is quantized, and sound engines round ties differently. So it is judged by its layers.")
    if passed:
        say(
            f"Fed the reference's inputs, each of {rounding.layers} agrees as far as rounding allows. "
            f"At most {rounding.differing_share:.2%} of a layer's codes differ."
        )
    if rounding.outputs:
        say("Distance from the same graph without rounding:")
        rows = (
            [d.name, _number(d.ours), _number(d.reference), "ok" if d.passed else "too far"] for d in rounding.outputs
        )
        print_table(["output", "netconv>", "reference>", "result"], rows)


def _print_blame(blame: "Blame") -> None:
    if blame.command is None:
        say("No rewrite is at fault: the outputs differ with all of them off.")
        return
    if blame.rewrites:
        say(f"After {blame.trials} trial runs, these rewrites are at fault:")
        for rewrite in blame.rewrites:
            say(f"  {rewrite['pass']} on {rewrite['layer']}")
    say("This gives a model that agrees:" if blame.rewrites else "The source agrees if it is converted again:")
    say(blame.command)


def _print_comparisons(title: str, comparisons: Sequence["Comparison"]) -> None:
    say(title)
    print_table(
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
