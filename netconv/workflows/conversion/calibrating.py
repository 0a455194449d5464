"""Finds the sample inputs that a conversion's options name."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netconv.base.errors import NetconvError
from netconv.base.progress import ProgressBar, no_progress_bar
from netconv.ir.graph import Model
from netconv.workflows.conversion.options import ConvertOptions

if TYPE_CHECKING:
    from netconv.workflows.calibration.workflow import Calibrator

DEFAULT_SIZE = 512
FROM_PYTHON = "<inputs from Python>"  # what a model records in place of a folder


def folder_or_mark(given: object) -> str | None:
    """Returns the value of the option `calibration`. A folder is recorded so that it is found from anywhere."""
    if isinstance(given, str | os.PathLike):
        if not os.fspath(given):
            raise NetconvError("--calibration is empty. Give a folder of sample inputs.")
        return os.path.abspath(os.path.expanduser(given))
    return None if given is None else FROM_PYTHON


def calibrator_for(
    options: ConvertOptions, inputs: Any = None, progress: ProgressBar = no_progress_bar
) -> "Calibrator | None":
    """`inputs` is the iterable, if the options have the mark for one."""
    if not (folder := options.calibration):
        return None
    # Imported here, since most conversions need neither ONNX Runtime nor Pillow.
    from netconv.data.images import ImageOptions
    from netconv.data.samples import Samples
    from netconv.workflows.calibration.reference import has_separate_items
    from netconv.workflows.calibration.workflow import Calibrator

    images = ImageOptions.of(options.resize, options.crop, options.mean, options.std)
    size = options.calibration_size or DEFAULT_SIZE
    if folder != FROM_PYTHON:
        if not Path(folder).is_dir():
            raise NetconvError(f"--calibration takes a folder of .npy, .npz or image files, and {folder} is none.")
        return Calibrator(
            lambda model: Samples.of_folder(model, Path(folder), images, partial(has_separate_items, model))[:size],
            progress,
        )
    if inputs is None:
        raise NetconvError("The model was calibrated on inputs from Python. To convert it again, use a folder of them.")
    if images != ImageOptions():
        raise NetconvError("resize, crop, mean and std apply to a folder of images, and calibration is none.")

    def samples_for(model: Model) -> Samples:
        return Samples.of_iterable(model, inputs, partial(has_separate_items, model), size)[:size]

    return Calibrator(samples_for, progress)
