"""Where a training starts, and the checkpoints from which it resumes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from netconv.base.errors import NetconvError
from netconv.formats.files import blaming
from netconv.formats.guard import WriteGuard
from netconv.formats.native import pair
from netconv.formats.native.progress import TrainingProgress
from netconv.formats.writing.spares import keeping_earlier
from netconv.ir.graph import Model
from netconv.workflows.conversion.eval_mode import note_training_only_code
from netconv.workflows.conversion.in_memory import ModuleExport, SourceLike, source_file
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.saving import destination_of
from netconv.workflows.conversion.trainable import for_any_batch, open_trainable
from netconv.workflows.conversion.workflow import is_converted
from netconv.workflows.training.running import RunningStep

log = logging.getLogger(__name__)

_SIZES = {"batch", "input_shape"}


@dataclass(frozen=True)
class TrainingStart:
    """A model to train, with what its file records."""

    model: Model
    options: ConvertOptions
    sizes: Mapping[str, Any]  # the options that fix the sizes of the trained model
    progress: TrainingProgress | None = None

    def options_with(self, given: ConvertOptions) -> ConvertOptions:
        """The given layers to freeze replace a checkpoint's, so that a training can go on with more weights."""
        layers = given.model_dump(include={"freeze", "unfreeze"}, exclude_unset=True) if self.progress else {}
        return self.options.extended_by(given).model_copy(update=layers)


def open_start(source: SourceLike, export: ModuleExport) -> TrainingStart:
    with source_file(source, export=export) as file:
        start = _start_in(file.path)
    if file.example:
        note_training_only_code(start.model, source, file.example)
    return start


def _start_in(path: Path) -> TrainingStart:
    converted, progress = pair.read(path) if is_converted(path) else (None, None)
    if converted and progress:
        with blaming(path):
            options, sizes = map(ConvertOptions.model_validate, (progress.options, progress.sizes))
        # `read_from` would protect these files, which the next checkpoint must be able to replace.
        return TrainingStart(replace(converted, read_from=()), options, sizes.model_dump(include=_SIZES), progress)
    model, options = open_trainable(converted or path)
    # Training changes the weights, so the source no longer describes this model.
    model = replace(model, source=None, read_from=(*(converted.read_from if converted else ()), *model.read_from))
    return TrainingStart(model, for_any_batch(model, options), options.model_dump(include=_SIZES))


def restore(step: RunningStep, start: TrainingStart, options: ConvertOptions) -> None:
    """Gives the checkpoint's count of steps and its moments to a new step, which holds the weights already."""
    if not (progress := start.progress) or not progress.steps:
        return
    step.count = progress.steps
    wanted = step.model.training_states.keys() - step.held
    is_same_optimizer = (options.optimizer, options.betas) == (start.options.optimizer, start.options.betas)
    if wanted and not (is_same_optimizer and wanted <= progress.moments.keys()):
        log.warning("The optimizer or the trained weights are not the checkpoint's, so all moments start from zero.")
        return
    for name in sorted(wanted):
        step.write(name, progress.moments[name])


def save_checkpoint(model: Model, progress: TrainingProgress, path: Path, *, force: bool) -> None:
    if path.exists() and not path.is_file():
        raise NetconvError(f"{path} cannot be a checkpoint. Give a file name that ends in .json.")
    destination = destination_of(path, "netconv")
    assert destination.h5 is not None
    WriteGuard(model.read_from, force=force).check(named=[path], derived=[destination.h5], is_checkpoint=True)
    with blaming(path), keeping_earlier(path, destination.h5):
        pair.save(model, path, destination.h5, progress)
