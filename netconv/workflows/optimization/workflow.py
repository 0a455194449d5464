"""The `optimize` workflow: search on one part of the data, then check the winner on another."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netconv.base.errors import NetconvError
from netconv.data.images import ImageOptions
from netconv.ir.graph import Model
from netconv.runtime.compiler.support import check_support
from netconv.workflows.conversion.calibrating import FROM_PYTHON
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.pass_choice import options_for_onnx
from netconv.workflows.conversion.workflow import convert_command, reconvert, reconvert_quietly
from netconv.workflows.optimization.converting import Converter
from netconv.workflows.optimization.dataset import Dataset
from netconv.workflows.optimization.judging import Budget, Judge
from netconv.workflows.optimization.results import Loss, Optimization
from netconv.workflows.optimization.search import Search, SearchSettings, Trial
from netconv.workflows.validation.lossy import lossy_passes

_STEP_BACK = 0.6  # after a winner fails on the other items, the next may use this share of what it used


@dataclass(frozen=True, kw_only=True)
class OptimizeRequest:
    inputs: Any  # a folder, or an iterable
    images: ImageOptions
    seed: int
    budget: Budget
    search: SearchSettings
    output: Path | None  # for the command to name

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise NetconvError(f"--seed is a whole number from 0 up, not {self.seed}.")


def optimize_source(source: Path, base: ConvertOptions, request: OptimizeRequest, *, is_file: bool) -> Optimization:
    """`base` has the user's own options. A source that is no file has no command."""
    budget, settings = request.budget, request.search
    model = _float_model(source, base)
    needs_targets = budget.max_drop is not None
    data = Dataset.of(
        model, request.inputs, request.images, request.seed, needs_targets=needs_targets, has_metric=bool(budget.metric)
    )
    if settings.batch > 1 and (data.search.reader.fixed_size or data.search.reader.is_stream or budget.metric):
        raise NetconvError("--batch needs a model with a dynamic batch and no state, and does not go with a metric.")
    converter = Converter(source, base, data, request.images, settings.bar)
    search = Search(model, converter, data, Judge(budget, data), settings)
    search.try_forms()
    notes: list[str] = []
    trial, held_out = _checked_winner(search, converter, data, request, notes)
    if search.has_run_out:
        notes.append("A larger --budget would try more candidates.")
    options = converter.complete(trial.options)
    has_files = is_file and data.folder is not None
    output = request.output or source.with_suffix(".json")
    keywords = options.model_dump(exclude_defaults=True)
    if options.calibration == FROM_PYTHON:
        del keywords["calibration"]
    return Optimization(
        goal=settings.goal,
        max_drop=budget.max_drop,
        max_error=budget.max_error,
        has_metric=bool(budget.metric),
        device=search.bench.device,
        candidates=[each.candidate for each in search.trials],
        winner=trial.candidate,
        held_out=held_out,
        calibration_items=len(data.calibration),
        options=keywords,
        command=convert_command(source, options, output) if has_files else None,
        notes=notes,
        model=reconvert_quietly(
            source, options_for_onnx(options) if settings.kind == "onnx" else options, converter.calibrator
        ),
    )


def _float_model(source: Path, base: ConvertOptions) -> Model:
    if base.train:
        raise NetconvError("A training step cannot be optimized. Give the trained model.")
    model = reconvert(source, base)
    if lossy := lossy_passes(model):
        raise NetconvError(f"The options ask for {lossy[0]}, which `optimize` chooses itself. Leave that out.")
    check_support(model)
    return model


def _checked_winner(
    search: Search, converter: Converter, data: Dataset, request: OptimizeRequest, notes: list[str]
) -> tuple[Trial, Loss]:
    """Returns the best trial for which the budget holds on the unseen items and on all, with its loss on the former."""
    limit = 1.0
    while True:
        search.try_mixtures(limit)
        trial = search.best(limit)
        if not trial.candidate.layers:
            return trial, search.loss_on(search.bench.reference, data.report, "Checking")
        session = request.search.open_session(converter.convert(trial.options))
        held_out, seen = (search.loss_on(session, part, "Checking") for part in (data.report, data.calibration))
        if request.budget.holds_on([held_out]) and request.budget.holds_on([held_out, seen, trial.candidate.loss]):
            return trial, held_out
        notes.append(f"The candidate {trial.candidate.name!r} lost too much on the other items, and was set aside.")
        search.set_aside(trial)
        limit = _STEP_BACK * trial.candidate.loss.usage
