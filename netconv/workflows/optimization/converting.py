"""Converts one source in many ways, on one calibration."""

from pathlib import Path

from netconv.base.progress import ProgressBar
from netconv.data.images import ImageOptions
from netconv.ir.graph import Model
from netconv.passes.base import Stage
from netconv.passes.registry import all_passes
from netconv.workflows.calibration.workflow import Calibrator
from netconv.workflows.conversion.calibrating import FROM_PYTHON, folder_or_mark
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import reconvert_quietly
from netconv.workflows.optimization.dataset import Dataset


class Converter:
    def __init__(
        self, source: Path, base: ConvertOptions, data: Dataset, images: ImageOptions, bar: ProgressBar
    ) -> None:
        self.source = source
        self.calibrator = Calibrator(lambda model: data.calibration, bar)
        self._base = base
        self._calibration = ConvertOptions(
            calibration=folder_or_mark(data.folder) or FROM_PYTHON, calibration_size=len(data.calibration)
        ).extended_by(ConvertOptions.model_validate(images.as_keywords()))

    def complete(self, options: ConvertOptions) -> ConvertOptions:
        """Adds the user's own options, and the calibration where it applies."""
        options = self._base.extended_by(options)
        return options.extended_by(self._calibration) if options.quantize or options.quantize_weights else options

    def convert(self, options: ConvertOptions) -> Model:
        return reconvert_quietly(self.source, self.complete(options), self.calibrator)

    def layer_by_layer(self, options: ConvertOptions) -> Model:
        """Converts so that each layer still reads and writes the float model's tensors."""
        spreading = [rule.name for rule in all_passes() if rule.stage in (Stage.MOVE, Stage.CARRY)]
        return self.convert(options.extended_by(ConvertOptions(disable_pass=spreading)))
