"""`netconv.validate`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from netconv.api.requests import (
    CHECKED_LATER,
    File,
    Numbers,
    ValidateRequest,
    input_request,
    optional_path,
    torch_model,
)
from netconv.api.results import TrainingResult, ValidationResult
from netconv.api.session import Session, session_opener
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError
from netconv.base.progress import Progress
from netconv.base.training_options import LossName, OptimizerName
from netconv.data.folders import folder_of
from netconv.data.images import ImageOptions
from netconv.display.progress import progress_bar
from netconv.ir.graph import Model
from netconv.kernels.core.target import Family
from netconv.runtime.compiler.support import why_it_cannot_run
from netconv.runtime.inspection.inspector import inspecting_plan
from netconv.runtime.options import Precision, RuntimeOptions
from netconv.runtime.plan.files import is_plan
from netconv.workflows.compiling.plan_models import PlanFile
from netconv.workflows.conversion.in_memory import NAME
from netconv.workflows.conversion.workflow import ModelLike, file_of, is_converted, opened, training_options
from netconv.workflows.validation import workflow
from netconv.workflows.validation.comparator import ComparisonSettings
from netconv.workflows.validation.folder import validate_folder
from netconv.workflows.validation.subject import OPTIMIZED_GRAPH, Backend, Export, PlanBackend
from netconv.workflows.validation.training import validate_training

log = logging.getLogger(__name__)

_UNSAVED = Path("model.json")  # what `blame` calls a model that has no file


@checked_call(**CHECKED_LATER)
def validate(
    model: ModelLike,
    *,
    tolerance: float | None = None,
    max_drop: float | None = None,
    per_layer: bool = False,
    blame: bool = False,
    labels: File | None = None,
    strict: bool = False,
    torch: Any = None,
    weights: File | None = None,
    onnx: File | None = None,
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
    train: bool = False,
    loss: LossName | None = None,
    ignore_index: int | None = None,
    class_axis: int | None = None,
    soft_labels: bool | None = None,
    label_smoothing: float | None = None,
    optimizer: OptimizerName | None = None,
    lr: float | None = None,
    momentum: float | None = None,
    betas: Sequence[float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    freeze: str | Sequence[str] | None = None,
    unfreeze: str | Sequence[str] | None = None,
) -> ValidationResult | TrainingResult:
    """Compares a model's outputs with PyTorch's, or with its ONNX source's, as `netconv validate` does.

    The model may be a compiled plan. A mismatch raises no exception: the result has `passed`, and is false itself if
    that is.

    - `tolerance` is the largest relative error. The default is 1e-3, or 3e-2 in half precision.
    - `max_drop` gives the verdict on top-1 accuracy instead, on a folder with a subfolder for each class. It is the
      most points that the model may lose to the reference. If `tolerance` is given too, both must hold.
    - `per_layer` compares every layer too, and `blame` finds the rewrites that cause a mismatch.
    - `labels` is a text file with one class name on each line, for a folder with a subfolder for each class.
    - `strict` fails on any mismatch, whatever might explain it.
    - `torch` is the PyTorch reference: a module, an ExportedProgram, a .pt2 or TorchScript file, or
      "package.module:factory", whose weights may come from the file `weights`. A live module is left unchanged.
    - `onnx` is the ONNX reference. The default is the source that the model records.
    - `inputs` is whatever `Session.run` takes, or files, or a folder. Without it the inputs are random, with the
      sizes of `input_shape` and `batch`. `seed` decides their values, and those of random operators.
    - `resize`, `crop`, `mean` and `std` preprocess image files, in that order. Each is one number or several.
    - The keywords from `device` to `progress` are those of `Session`.
    - `train` compares the model's training step with PyTorch's. The keywords after it are those of `Trainer`, and
      `soft_labels` makes the labels the classes' probabilities.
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
    request = ValidateRequest(
        inputs=input_request(inputs, input_shape, batch, seed, ImageOptions.of(resize, crop, mean, std)),
        runtime=runtime,
        training=training_options(
            train=train,
            loss=loss,
            ignore_index=ignore_index,
            class_axis=class_axis,
            soft_labels=soft_labels,
            label_smoothing=label_smoothing,
            optimizer=optimizer,
            lr=lr,
            momentum=momentum,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            freeze=freeze,
            unfreeze=unfreeze,
        ),
        torch=torch_model(torch, weights),
        onnx=optional_path(onnx),
        tolerance=None if tolerance is None else float(tolerance),
        max_drop=None if max_drop is None else float(max_drop),
        per_layer=bool(per_layer),
        blame=bool(blame),
        labels=optional_path(labels),
        strict=bool(strict),
    )
    return run_validation(model, request)


def run_validation(given: ModelLike, request: ValidateRequest) -> ValidationResult | TrainingResult:
    """Does the work of the function and of the command."""
    path = file_of(given)
    label = str(path or "the model")
    if request.max_drop is not None and not folder_of(request.inputs):
        raise NetconvError("--max-drop needs labelled data. Give a folder with a subfolder for each class as --input.")
    settings = ComparisonSettings(
        request.tolerance, request.torch, strict=request.strict, label=label, max_drop=request.max_drop
    )
    if path and is_plan(path):
        return _validate_plan(PlanFile(path), request, settings)
    if request.training.train:
        return _validate_step(path or opened(given), request, settings)
    model = opened(given)
    if model.training_states:
        return _validate_step(path or model, request, settings)
    return _validate_inference(model, path, request, replace(settings, onnx=request.onnx, per_layer=request.per_layer))


def _validate_step(origin: Path | Model, request: ValidateRequest, settings: ComparisonSettings) -> TrainingResult:
    if request.max_drop is not None:
        raise NetconvError("--max-drop judges a classifier's accuracy, and does not go with a training step.")
    if not request.torch or request.onnx or request.blame:
        raise NetconvError("A training step is compared with autograd. Give --torch, and neither --onnx nor --blame.")
    result = validate_training(origin, request.step_options, session_opener(request.runtime), request.inputs, settings)
    return TrainingResult(**vars(result))


def _validate_plan(plan: PlanFile, request: ValidateRequest, settings: ComparisonSettings) -> ValidationResult:
    if request.training.train or request.blame:
        raise NetconvError(f"--train and --blame need the model, and {plan.path} is a compiled plan.")
    session = Session(plan.path, **vars(request.runtime))
    with inspecting_plan(session) as inspector:
        options = replace(inspector.options, device=inspector.device.index)
    request = replace(request, inputs=plan.fitted(request.inputs))
    settings = replace(settings, onnx=request.onnx, per_layer=request.per_layer)
    backend = PlanBackend(session, session_opener(options))
    return _validate_inference(plan.model(request.onnx), None, request, settings, backend)


def _validate_inference(
    model: Model,
    path: Path | None,
    request: ValidateRequest,
    settings: ComparisonSettings,
    backend: Backend | None = None,
) -> ValidationResult:
    settings = replace(settings, torch=settings.torch and settings.torch.called_as(model))
    folder = folder_of(request.inputs)
    if request.labels and not folder:
        raise NetconvError("--labels names the classes of a folder's subfolders. Give the folder with --input.")
    source = path if path and not is_converted(path) else None
    if request.blame:
        settings = replace(settings, blame_into=source.with_suffix(".json") if source else path or _UNSAVED)
    runtime = replace(request.runtime, progress=iter) if folder else request.runtime  # a folder has its own bar
    backend = backend or _fallback(model, source, request) or session_opener(runtime)
    if folder:
        bar = progress_bar("Validating")
        result = validate_folder(model, backend, folder, request.inputs, settings, request.labels, bar)
    else:
        result = workflow.validate(model, backend, request.inputs, settings)
    if result.blame and result.blame.command and model.source and model.source.keeper:
        # The source is a ModelProto, whose temporary path would mean nothing to the caller.
        command = result.blame.command.replace(str(model.source.path), NAME)
        result = replace(result, blame=replace(result.blame, command=command))
    return ValidationResult(**vars(result))


def _fallback(model: Model, source: Path | None, request: ValidateRequest) -> Export | None:
    """Lets ONNX Runtime run a source file that netconv's runtime cannot, if only the outputs are compared."""
    if source is None or request.per_layer or request.blame:
        return None
    problem = why_it_cannot_run(model)
    if not problem:
        return None
    has_other_onnx = request.onnx is not None and request.onnx.resolve() != source.resolve()
    export = source if request.torch or has_other_onnx else None
    log.warning(f"{problem}\nSo ONNX Runtime runs {export or OPTIMIZED_GRAPH} instead.")
    return Export(export, problem)
