"""How far one output is from its reference. Errors are relative: an absolute one would let zeros pass."""

import math
from dataclasses import dataclass

import numpy as np

from netconv.ir.types import BFLOAT16, FLOAT16, Array, shape_text
from netconv.workflows.validation.scales import channel_shares, value_scales

# A channel is held to its own scale, but to no less than this share of the whole tensor's...
_CHANNEL_FLOOR = 1e-2
# ...and never more tightly than float32 rounding in a deep network allows.
_ROUNDING_NOISE = 1e-5
_BFLOAT16_STEP = 2**-7
_LEAST_FLOAT16_STEP = 2**-24
# The largest of many rounding errors is this many times a typical one, with room to spare.
_TIMES_THE_NOISE = 20
NOT_FINITE = "it differs from the reference in where it has NaN or infinity"
_CHANNEL_ERROR = "a channel's error, on that channel's own scale,"


@dataclass(frozen=True)
class Comparison:
    name: str
    passed: bool
    problem: str = ""
    max_error: float | None = None
    mean_error: float | None = None
    channel_error: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None
    robust_error: float | None = None  # `max_error`, on scales that outliers do not set

    @property
    def distance(self) -> float:
        """The error by which comparisons are ranked. A mismatch that has no figure ranks as the worst."""
        if self.robust_error is not None:
            return self.robust_error
        return 0.0 if self.passed else math.inf


def is_float(array: Array) -> bool:
    return bool(array.dtype.kind == "f" or array.dtype == BFLOAT16)


def underflows(array: Array, steps: int) -> bool:
    """Whether the array is float16, and all its values are within so many of that type's least steps from zero."""
    return array.dtype == FLOAT16 and array.size > 0 and bool(np.abs(array).max() <= steps * _LEAST_FLOAT16_STEP)


def compare(name: str, ours: Array, reference: Array, tolerance: float, noise: Array | None = None) -> Comparison:
    """Compares a tensor with the reference's.

    `noise` is how far rounding alone moves each value of the reference. It can excuse only the small values.
    """
    if ours.shape != reference.shape:
        return Comparison(name, False, f"its shape is {shape_text(ours.shape)}, not {shape_text(reference.shape)}")
    if reference.dtype.kind in "OU":
        is_same = np.array_equal(ours, reference)
        return Comparison(name, is_same, "" if is_same else "its strings differ")
    unequal_integers = 0 if is_float(reference) else int(np.count_nonzero(ours != reference))
    tolerance = max(tolerance, _BFLOAT16_STEP) if reference.dtype == BFLOAT16 else tolerance
    step = _LEAST_FLOAT16_STEP if reference.dtype == FLOAT16 else 0
    ours, reference = ours.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(reference)
    if not np.array_equal(ours[~finite], reference[~finite], equal_nan=True):
        return Comparison(name, False, NOT_FINITE)
    top1 = _top1_agreement(ours, reference)
    ours, reference = np.where(finite, ours, 0), np.where(finite, reference, 0)
    error, size = np.abs(ours - reference), np.abs(reference)
    if step:  # near zero, one step is a large share of a value
        error = np.where(error > step, error, 0)
    largest = float(size.max(initial=0))
    if largest == 0:
        if error.any():
            return Comparison(name, False, "the reference is all zeros, and the output is not")
        return Comparison(name, True, max_error=0.0, mean_error=0.0, channel_error=0.0, robust_error=0.0)

    scales = value_scales(size)
    floor = min(1, max(_CHANNEL_FLOOR, _ROUNDING_NOISE / tolerance if tolerance else 1))
    by_channel = error / scales / channel_shares(size / scales, floor)
    max_error, robust_error = float(error.max()) / largest, float((error / scales).max())
    channel_error = float(by_channel.max())
    problem = ""
    if unequal_integers:
        problem = f"{unequal_integers} values differ, and integers must match exactly"
    elif max_error > tolerance:
        problem = f"its error is above {tolerance:g}"
    elif channel_error > tolerance and not _is_noise(error, by_channel > tolerance, noise):
        which = "its error, apart from the outliers," if robust_error > tolerance else _CHANNEL_ERROR
        problem = f"{which} is above {tolerance:g}"
    cosine = _cosine(np.ravel(ours / scales), np.ravel(reference / scales))
    mean_error = float(error.mean()) / largest
    return Comparison(name, not problem, problem, max_error, mean_error, channel_error, cosine, top1, robust_error)


def _cosine(first: Array, second: Array) -> float:
    norms = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(np.vdot(first, second)) / norms if norms else 0.0


def _is_noise(error: Array, differing: Array, noise: Array | None) -> bool:
    """Whether the noise explains the errors. It uses a quantile, since a few values may jump at a threshold."""
    if noise is None or noise.shape != error.shape:
        return False
    return bool(error[differing].max() <= _TIMES_THE_NOISE * np.quantile(noise[differing], 0.75, method="lower"))


def class_scores(output: Array) -> Array | None:
    """The output as [batch, classes], or None unless it has that shape apart from trailing axes of extent 1."""
    is_flat = output.ndim > 1 and output.shape[1] > 1 and 0 < output.size == output.shape[0] * output.shape[1]
    return output.reshape(output.shape[:2]) if is_flat and output.dtype.kind not in "OU" else None


def _top1_agreement(ours: Array, reference: Array) -> float | None:
    return None if class_scores(ours) is None else float(np.mean(ours.argmax(1) == reference.argmax(1)))
