"""Calibrates a float model: its statistics, then its scalings, then the layers that should stay in float."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from netconv.base.errors import NetconvError
from netconv.base.progress import ProgressBar
from netconv.data.samples import Samples
from netconv.ir.graph import Model
from netconv.ir.ops.quantization import SUMS_INTEGERS, WRITES_QUANTIZED
from netconv.ir.records import Decision
from netconv.passes.numerics.calibration import Calibration
from netconv.passes.quantize.weights import Weights, weights_of
from netconv.workflows.calibration.scalings import choose_scalings
from netconv.workflows.calibration.sensitivity import sensitive_layers
from netconv.workflows.calibration.statistics import gather_statistics

# Storing a value as a float, and not as a byte, takes about as long as this many multiplications save.
_WORK_OF_A_VALUE = 24
_ROUNDING_DATA = WRITES_QUANTIZED | SUMS_INTEGERS


@dataclass(frozen=True)
class _Result:
    rewrites: tuple[Decision, ...]  # that made the float model
    for_integers: bool
    calibration: Calibration


class Calibrator:
    """Calibrates the conversions of one source on one data set. It keeps the last result, for the next to reuse."""

    def __init__(self, samples_for: Callable[[Model], Samples], progress: ProgressBar) -> None:
        self._samples_for = samples_for
        self._progress = progress
        self._last: _Result | None = None

    def calibrate(self, model: Model, rewrites: tuple[Decision, ...], *, for_integers: bool) -> Calibration:
        if not self._last or self._last.rewrites != rewrites or (for_integers and not self._last.for_integers):
            self._last = None  # frees its memory first
            self._last = _Result(rewrites, for_integers, self._calibrate(model, for_integers))
        return self._last.calibration

    def _calibrate(self, model: Model, for_integers: bool) -> Calibration:
        if for_integers and (layer := next((op for op in model.operations() if op.op in _ROUNDING_DATA), None)):
            raise NetconvError(f"The model is quantized already, as in layer {layer.name!r}. Give its float original.")
        samples = self._samples_for(model)
        candidates = (weights_of(model, node) for node in model.graph.nodes)
        found = list({each.constant.name: each for each in candidates if isinstance(each, Weights)}.values())
        with self._progress("Calibrating") as advance:
            statistics = gather_statistics(model, found, samples, advance)
        moments = {name: each.moments for name, each in statistics.items()}
        if not for_integers:
            return Calibration(moments)
        with self._progress("Finding sensitive layers") as advance:
            scalings = choose_scalings(found, statistics)
            offsets = {name: scaling.mean_error(statistics[name].pixels) for name, scaling in scalings.items()}
            calibration = Calibration(moments, scalings, offsets)
            work = {
                layer.name: own.rows * weights.constant.values.size + own.values * _WORK_OF_A_VALUE
                for weights in found
                for layer in weights.products
                if (own := statistics.get(layer.name))
            }
            return replace(calibration, sensitive=sensitive_layers(model, calibration, work, samples, advance))
