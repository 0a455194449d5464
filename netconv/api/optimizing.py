"""`netconv.optimize`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from netconv.api.requests import CHECKED_LATER, File, Numbers, optional_path
from netconv.api.session import session_opener
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError
from netconv.base.progress import no_progress_bar
from netconv.data.images import ImageOptions
from netconv.display.blocks import Blocks, Printable
from netconv.display.optimization import candidate_line, optimization_blocks
from netconv.formats.guard import require_suffix
from netconv.formats.native.pair import load
from netconv.ir.graph import Model
from netconv.runtime.options import Precision, RuntimeOptions
from netconv.workflows.conversion.in_memory import SourceFile, source_file
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.conversion.workflow import ModelLike, file_of, is_converted, options_from, recorded_options
from netconv.workflows.optimization.dataset import Metric
from netconv.workflows.optimization.judging import Budget
from netconv.workflows.optimization.results import Goal, Optimization
from netconv.workflows.optimization.search import SearchSettings
from netconv.workflows.optimization.workflow import OptimizeRequest, optimize_source


class OptimizeResult(Printable, Optimization):
    """The result of `optimize`. It has the winner as `model`, and the fields of `netconv optimize --json`.

    `plot(path)` writes an HTML page that plots the candidates' size, time and loss.
    """

    def _blocks(self) -> Blocks:
        return optimization_blocks(self)

    @checked_call()
    def plot(self, path: File) -> None:
        from netconv.workflows.optimization.plot import write_plot  # plotly loads slowly

        require_suffix(Path(path), "plot", ".html", ".htm")
        write_plot(Path(path), self, f"Candidates for {self.goal}", self._repr_html_())


@checked_call(**CHECKED_LATER, inputs=Any, metric=Callable[..., Any] | None)
def optimize(
    model: ModelLike,
    *,
    inputs: File | Iterable[Any],
    max_drop: float | None = None,
    max_error: float | None = None,
    goal: Goal = "speed",
    metric: Metric | None = None,
    labels: File | None = None,
    budget: float = 180,
    batch: int = 1,
    seed: int = 0,
    resize: Numbers | None = None,
    crop: Numbers | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    config: File | None = None,
    device: int | str | None = None,
    precision: Precision | None = None,
    progress: Callable[[str], object] | None = None,
) -> OptimizeResult:
    """Finds the fastest or the smallest conversion that loses no more than you accept, as `netconv optimize` does.

    A converted `model` stands for its source, with the options that it records.

    - `inputs` is a folder, or an iterable of what `Session.run` takes. With `max_drop`, the folder has a subfolder for
      each class, and the iterable gives pairs of inputs and their classes, as a DataLoader does.
    - `max_drop` is in points of top-1 accuracy. `max_error` is a relative error, as the `tolerance` of `validate` is.
    - `goal` is "speed" or "size".
    - `metric(outputs, target)` takes the place of the accuracy. It scores the outputs of one entry, by name, against
      its target, which for a folder is the file's path. Higher is better, and `max_drop` is then in its unit.
    - `labels` names the classes of the subfolders, and the four keywords from `resize` on prepare images.
    - `budget` is the time in seconds after which no new trial starts. `batch` is the size at which runs are timed.
    - `seed` decides which items are searched on, and which are reported on.
    - `config` is a TOML file of `convert`'s options, which every candidate gets.
    - `device` and `precision` are those of `Session`. `progress` gets a line of text for each candidate.
    """
    settings = SearchSettings(
        goal=goal,
        seconds=budget,
        kind="netconv",
        batch=batch,
        open_session=session_opener(RuntimeOptions(device=device, precision=precision)),
        bar=no_progress_bar,
        on_candidate=lambda candidate: progress and progress(candidate_line(candidate)),
    )
    request = OptimizeRequest(
        inputs=inputs,
        images=ImageOptions.of(resize, crop, mean, std),
        seed=seed,
        budget=Budget(max_drop, max_error, metric, optional_path(labels)),
        search=settings,
        output=None,
    )
    return run_optimization(model, options_from(config), request)


def run_optimization(model: ModelLike, options: ConvertOptions, request: OptimizeRequest) -> OptimizeResult:
    if (file := file_of(model)) and is_converted(file):
        model = load(file)
    if isinstance(model, Model):
        if model.source is None or not model.source.path.is_file():
            raise NetconvError("The converted model's source has moved or is gone. Give the ONNX file instead.")
        exact = recorded_options(model).without_rounding().model_copy(update={"relu6_to_relu": False})
        options = exact.extended_by(options)
        return _optimized(SourceFile(recorded_source(model), model.source.keeper), options, request)
    with source_file(model, argument="model") as source:
        return _optimized(source, options, request)


def _optimized(source: SourceFile, options: ConvertOptions, request: OptimizeRequest) -> OptimizeResult:
    found = optimize_source(source.path, options, request, is_file=not source.keeper)
    source.kept_by(found.model)
    return OptimizeResult(**vars(found))
