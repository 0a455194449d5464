"""`netconv.report`, for a model, two conversions, a compiled plan, or the times that the C runner has measured."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from netconv.api.requests import CHECKED_LATER, File, Numbers, input_request, optional_path
from netconv.api.session import Session, session_opener
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError
from netconv.base.progress import Progress
from netconv.data.images import ImageOptions
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.formats.guard import WriteGuard, model_files, require_suffix
from netconv.ir.assembly import assemble
from netconv.ir.graph import Model
from netconv.kernels.core.target import Family
from netconv.runtime.inspection.inspector import inspecting_plan
from netconv.runtime.options import Precision, RuntimeOptions
from netconv.runtime.plan.files import is_plan
from netconv.workflows.benchmark.plan_profile import Times, is_times_file, read_times, time_plan
from netconv.workflows.compiling.plan_models import PlanFile
from netconv.workflows.conversion.workflow import ModelLike, file_of, opened
from netconv.workflows.report.content import ReportSettings, compared_content, gather_content, timed_content
from netconv.workflows.report.page import write_page

log = logging.getLogger(__name__)

_RUNS = 9


@dataclass(frozen=True, kw_only=True)
class ReportRequest:
    inputs: InputRequest
    runtime: RuntimeOptions
    onnx: Path | None
    tolerance: float | None
    times: Path | None

    def __post_init__(self) -> None:
        if self.tolerance is not None and self.tolerance < 0:
            raise NetconvError(f"--tolerance must be 0 or more, not {self.tolerance}.")


@checked_call(**CHECKED_LATER, compare=Any)
def report(
    model: ModelLike,
    path: File,
    *,
    compare: ModelLike | None = None,
    tolerance: float | None = None,
    onnx: File | None = None,
    times: File | None = None,
    inputs: Any = None,
    input_shape: Mapping[str, Sequence[int] | int] | None = None,
    batch: int | None = None,
    seed: int = 0,
    resize: Numbers | None = None,
    crop: Numbers | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    device: int | str | None = None,
    kernel_family: Family | None = None,
    kernels: Mapping[str, str] | None = None,
    local_sizes: Mapping[str, Sequence[int]] | None = None,
    precision: Precision | None = None,
    keep_fp32: str | Sequence[str] = (),
    state: Mapping[str, str] | Literal["auto"] | None = None,
    use_tuning: bool = True,
    check_kernels: bool = True,
    merge_launches: bool = True,
    progress: Progress = iter,
) -> None:
    """Writes one HTML page with a model's verdict, times, graph and errors, as `netconv report` does.

    The page's name must end in ".html". A verdict of failure raises no exception, and is logged as a warning.

    - `compare` is a second conversion of the same source, which the page sets beside the first.
    - `times` is a file of `netconv-run --bench`, whose times are shown in place of a run.
    - The other keywords are those of `validate`.
    """
    runtime = RuntimeOptions.from_keywords(
        device=device,
        kernel_family=kernel_family,
        kernels=kernels,
        local_sizes=local_sizes,
        precision=precision,
        keep_fp32=keep_fp32,
        state=state,
        use_tuning=use_tuning,
        check_kernels=check_kernels,
        merge_launches=merge_launches,
        seed=seed,
        progress=progress,
    )
    request = ReportRequest(
        inputs=input_request(inputs, input_shape, batch, seed, ImageOptions.of(resize, crop, mean, std)),
        runtime=runtime,
        onnx=optional_path(onnx),
        tolerance=None if tolerance is None else float(tolerance),
        times=optional_path(times),
    )
    page = Path(path)
    require_suffix(page, "report", ".html", ".htm")
    models = [model] if compare is None else [model, compare]
    files = filter(None, [*map(file_of, models), request.onnx])
    WriteGuard(read for file in files for read in model_files(file)).check([page])
    write_report(models, page, request)


def write_report(models: Sequence[ModelLike], page: Path, request: ReportRequest) -> None:
    """Does the work of the function and of the command, for one model or two."""
    settings = ReportSettings(session_opener(request.runtime), request.inputs, request.onnx, request.tolerance)
    content = _content(models[0], request, settings) if len(models) == 1 else _comparison(models, request, settings)
    write_page(page, content)
    for each in filter(None, (content, content.get("other"))):
        if each["verdict"]["status"] == "fail":
            log.warning(f"The verdict on {each['title']} is FAIL. {each['verdict']['headline']}")


def _content(given: ModelLike, request: ReportRequest, settings: ReportSettings) -> dict[str, Any]:
    path = file_of(given)
    if path and request.times is None and is_times_file(path):
        times = read_times(path)
        return timed_content(_model_of(times, path), Path(times.plan).name, times)
    plan = PlanFile(path) if path and is_plan(path) else None
    model = plan.model_or_stand_in() if plan else opened(given)
    title = path.name if path else "the model"
    if request.times:
        return timed_content(model, title, read_times(request.times))
    if plan:
        return timed_content(model, title, _measured(plan, model, request.runtime, request.inputs))
    return gather_content(model, title, settings)


def _comparison(models: Sequence[ModelLike], request: ReportRequest, settings: ReportSettings) -> dict[str, Any]:
    paths = [file_of(model) for model in models]
    if request.times or any(path and (is_plan(path) or is_times_file(path)) for path in paths):
        raise NetconvError("A comparison runs two models, and takes no plan and no times. Give the converted models.")
    names_differ = len({path and path.name for path in paths}) > 1
    titles = [
        (path.name if names_differ else str(path)) if path else f"the {place} model"
        for path, place in zip(paths, ("first", "second"), strict=True)
    ]
    return compared_content([opened(model) for model in models], titles, settings)


def _model_of(times: Times, times_file: Path) -> Model:
    """The times come from another machine, so their plan may lie elsewhere here."""
    name = Path(times.plan.replace("\\", "/")).name
    for path in (Path(times.plan), times_file.parent / name, Path(name)):
        if path.is_file() and is_plan(path):
            return PlanFile(path).model_or_stand_in()
    log.warning(f"{name} is not here, so the report has no graph. Give the model, and the times with --times.")
    return Model(assemble(21, {}, {}, {}, []))


def _measured(plan: PlanFile, model: Model, runtime: RuntimeOptions, request: InputRequest) -> Times:
    _, inputs = gather_inputs(model, replace(plan.fitted(request), states=plan.pairs))
    with inspecting_plan(Session(plan.path, **vars(runtime))) as inspector:
        layers = time_plan(inspector, inputs, _RUNS)
        device = str(inspector.device)
    shapes = {name: list(array.shape) for name, array in inputs.items() if name not in plan.pairs}
    return Times(plan=str(plan.path), device=device, shapes=shapes, layers=layers)
