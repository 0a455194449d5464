"""Finds the sample inputs that a conversion's options name."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from netconv.base.errors import NetconvError
from netconv.base.progress import ProgressBar, no_progress_bar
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
    if folder == FROM_PYTHON and inputs is None:
        raise NetconvError("The model was calibrated on inputs from Python. To convert it again, use a folder of them.")
    # Imported here, since most conversions need neither ONNX Runtime nor Pillow.
    from netconv.data.images import ImageOptions
    from netconv.data.samples import Samples, checked_source
    from netconv.workflows.calibration.reference import has_separate_items
    from netconv.workflows.calibration.workflow import Calibrator

    images = ImageOptions.of(options.resize, options.crop, options.mean, options.std)
    size = options.calibration_size or DEFAULT_SIZE
    given = checked_source(inputs if folder == FROM_PYTHON else folder, images, "--calibration")
    return Calibrator(
        lambda model: Samples.of(model, given, images, partial(has_separate_items, model), size), progress
    )
