"""`netconv.validate`."""

import inspect
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from netconv.api.keywords import File, Keywords, torch_model
from netconv.base.errors import NetconvError
from netconv.base.misuse import explaining_misuse
from netconv.data.folders import folder_of
from netconv.runtime.compiler.support import why_it_cannot_run
from netconv.workflows.conversion.in_memory import NAME
from netconv.workflows.conversion.workflow import ModelLike, file_of, is_converted, opened
from netconv.workflows.validation import workflow
from netconv.workflows.validation.comparator import Settings
from netconv.workflows.validation.folder import validate_folder
from netconv.workflows.validation.results import Validation
from netconv.workflows.validation.subject import OPTIMIZED_GRAPH, Backend, Export
from netconv.workflows.validation.training import TrainingValidation, validate_training

log = logging.getLogger(__name__)

_UNSAVED = Path("model.json")


@explaining_misuse
def validate(
    model: ModelLike,
    *,
    torch: Any = None,
    weights: File | None = None,
    onnx: File | None = None,
    tolerance: float | None = None,
    per_layer: bool = False,
    blame: bool = False,
    labels: File | None = None,
    strict: bool = False,
    **options: Any,
) -> Validation | TrainingValidation:
    """Compares a model's outputs with PyTorch's, or with its ONNX source's, as `netconv validate` does.

    `torch` may be a live module, which stays as it is. The other options are `inputs` (arrays, files or a folder),
    `input_shape`, `batch`, `seed`, `resize`, `crop`, `mean`, `std`, those of `Session`, and `train` with those of
    `Trainer`.
    """
    given = Keywords("validate", [*inspect.signature(validate).parameters][:-1], options)
    module, source, request = torch_model(torch, weights), Path(onnx) if onnx else None, given.request
    if tolerance is not None and tolerance < 0:
        raise NetconvError(f"--tolerance must be 0 or more, not {tolerance}.")
    path, tolerance = file_of(model), None if tolerance is None else float(tolerance)
    if given.training or (model := opened(model)).states:
        if not module or source or blame:
            raise NetconvError(
                "A training step is compared with autograd. Give --torch, and neither --onnx nor --blame."
            )
        origin = path or (model := opened(model))
        settings = Settings(tolerance, module, strict=strict, label=str(path or "the model"))
        return validate_training(origin, given.training, given.opener(), request, settings)
    folder = folder_of(request)
    if labels and not folder:
        raise NetconvError("--labels names the classes of a folder's subfolders. Give the folder with --input.")
    is_source = path is not None and not is_converted(path)
    settings = Settings(tolerance, module, source, per_layer, strict=strict, label=str(path or "the model"))
    if blame:
        settings = replace(settings, blame_into=path.with_suffix(".json") if path and is_source else path or _UNSAVED)
    if is_source and not per_layer and not blame and (problem := why_it_cannot_run(model)):
        has_other_reference = module is not None or (
            source is not None and path is not None and source.resolve() != path.resolve()
        )
        export = path if has_other_reference else None
        log.warning(f"{problem}\nSo ONNX Runtime runs {export or OPTIMIZED_GRAPH} instead.")
        engine: Backend = Export(export, problem)
    else:
        engine = given.opener(progress=iter) if folder else given.opener()  # a folder has a progress bar of its own
    if folder:
        result = validate_folder(model, engine, folder, request, settings, Path(labels) if labels else None)
    else:
        result = workflow.validate(model, engine, request, settings)
    if result.blame and result.blame.command and model.source and model.source.keeper:
        command = result.blame.command.replace(str(model.source.path), NAME)
        return replace(result, blame=replace(result.blame, command=command))
    return result
