"""`netconv.compile`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from netconv.analysis.states import state_pairs
from netconv.api.requests import CHECKED_LATER, File, Numbers, input_request, optional_path
from netconv.api.results import CompileResult
from netconv.base.calls import checked_call
from netconv.base.progress import Progress
from netconv.data.images import ImageOptions
from netconv.formats.files import blaming
from netconv.formats.guard import WriteGuard, model_files, require_suffix
from netconv.formats.writing.replacing import replacing
from netconv.kernels.core.target import Family
from netconv.runtime.compiler.precision import precision_of
from netconv.runtime.compiler.support import check_support
from netconv.runtime.options import Precision, RuntimeOptions
from netconv.runtime.plan.serialization import parts_of
from netconv.workflows.compiling.plan_models import origin_of
from netconv.workflows.compiling.summary import summarize
from netconv.workflows.compiling.workflow import CompileRequest, compile_model
from netconv.workflows.conversion.workflow import ModelLike, file_of, opened

SizeOrRange = int | Sequence[int]


@checked_call(**CHECKED_LATER, input_shape=Mapping[str, Any] | None, batch=Any)
def compile(
    model: ModelLike,
    path: File,
    *,
    input_shape: Mapping[str, SizeOrRange | Sequence[SizeOrRange]] | None = None,
    batch: SizeOrRange | None = None,
    target: File | None = None,
    check: bool = True,
    inputs: Any = None,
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
) -> CompileResult:
    """Writes a model's kernels, packed weights and plan to one file, as `netconv compile` does.

    `Session` and the C runner run that file without compiling anything. Its name must end in ".plan".

    - `input_shape` gives each dimension that varies a size or a range, which is `(low, high)` with both ends included,
      or `(low, high, step)`. An input's name takes one of those for each axis. `batch` is for each input's first axis,
      and is 1 by default.
    - `target` is a file with what `netconv-run --describe` printed on another device.
    - `check=False` neither runs nor validates the plan, which then has no sample for `netconv-run --check`.
    - `inputs` is that sample, as `validate` takes it, with the four keywords after it. The default is random values.
    - The keywords from `device` on are those of `Session`.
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
        progress=progress,
    )
    request = CompileRequest(
        input_shape=input_shape or {},
        batch=batch,
        target=optional_path(target),
        runtime=runtime,
        sample=input_request(inputs, None, None, 0, ImageOptions.of(resize, crop, mean, std)),
        check=bool(check),
    )
    file = file_of(model)
    WriteGuard([*(model_files(file) if file else ()), *filter(None, [request.target])]).check([Path(path)])
    return run_compilation(model, Path(path), request)


def run_compilation(given: ModelLike, path: Path, request: CompileRequest) -> CompileResult:
    """Does the work of the function and of the command."""
    require_suffix(path, "compile", ".plan")
    check_support(model := opened(given))
    runtime = replace(request.runtime, state=state_pairs(model, request.runtime.state))
    runtime = replace(runtime, precision=precision_of(model, runtime.precision))
    compiled, coverage, family = compile_model(model, replace(request, runtime=runtime))
    request.on_stage(f"Writing {path}")
    compiled = replace(compiled, origin=origin_of(model, file_of(given), path, runtime, family).as_text())
    parts = parts_of(compiled)
    with blaming(path), replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(parts)
    return CompileResult(**vars(summarize(compiled, path, sum(map(len, parts)), coverage)))
