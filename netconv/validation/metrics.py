"""How far one output is from its reference. Errors are relative: an absolute one would let zeros pass."""

from dataclasses import dataclass

import numpy as np

from netconv.model.types import BFLOAT16, Array, shape_text

DEFAULT_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}

# A channel is held to its own scale, but to no less than this share of the whole tensor's...
_CHANNEL_FLOOR = 1e-2
# ...and never more tightly than float32 rounding in a deep network allows.
_ROUNDING_NOISE = 1e-5
# Fewer values than this can all be small by chance, as one class's logit is.
_ENOUGH_VALUES = 8
_SCALE_GAP = 16
_BFLOAT16_STEP = 2**-7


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


def compare(name: str, ours: Array, reference: Array, tolerance: float) -> Comparison:
    if ours.shape != reference.shape:
        return Comparison(name, False, f"its shape is {shape_text(ours.shape)}, not {shape_text(reference.shape)}")
    if reference.dtype.kind in "OU":
        is_same = np.array_equal(ours, reference)
        return Comparison(name, is_same, "" if is_same else "its strings differ")
    is_exact = reference.dtype.kind != "f" and reference.dtype != BFLOAT16
    tolerance = max(tolerance, _BFLOAT16_STEP) if reference.dtype == BFLOAT16 else tolerance
    unequal = int(np.count_nonzero(ours != reference))
    ours, reference = ours.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(reference)
    if not np.array_equal(ours[~finite], reference[~finite], equal_nan=True):
        return Comparison(name, False, "NaN or infinity stands where the other has none")
    top1 = _top1_agreement(ours, reference)
    ours, reference = np.where(finite, ours, 0), np.where(finite, reference, 0)
    error, size = np.abs(ours - reference), np.abs(reference)
    scale = float(size.max(initial=0))
    if scale == 0:
        if error.any():
            return Comparison(name, False, "the reference is all zeros, and the output is not")
        return Comparison(name, True, max_error=0.0, mean_error=0.0, channel_error=0.0)

    max_error = float(error.max()) / scale
    floor = scale * min(1, max(_CHANNEL_FLOOR, _ROUNDING_NOISE / tolerance if tolerance else 1))
    axes = {1, error.ndim - 1} if error.ndim > 1 else range(error.ndim)
    channel_error = max((_channel_error(error, size, axis, floor) for axis in axes), default=max_error)
    problem = ""
    if is_exact and unequal:
        problem = f"{unequal} values differ, and integers must match exactly"
    elif max_error > tolerance:
        problem = f"its error is above {tolerance:g}"
    elif channel_error > tolerance:
        problem = f"a channel's error, on that channel's own scale, is above {tolerance:g}"
    norms = float(np.linalg.norm(ours.ravel()) * np.linalg.norm(reference.ravel()))
    cosine = float(np.vdot(ours, reference)) / norms if norms else 0.0
    return Comparison(name, not problem, problem, max_error, float(error.mean()) / scale, channel_error, cosine, top1)


def _channel_error(error: Array, size: Array, axis: int, floor: float) -> float:
    others = tuple(other for other in range(error.ndim) if other != axis)
    scales = size.max(others)
    if error.size < _ENOUGH_VALUES * len(scales):
        scales = _shared_scales(scales)
    return float((error.max(others) / np.maximum(scales, floor)).max())


def _shared_scales(scales: Array) -> Array:
    """Short channels share the largest scale, unless a good part of them lie below a wide gap."""
    ordered: Array = np.sort(scales)
    gaps = np.flatnonzero(ordered[1:] > _SCALE_GAP * ordered[:-1])
    if not gaps.size or (gaps[-1] + 1) * _ENOUGH_VALUES < len(scales):
        return np.asarray(ordered[-1])
    return np.asarray(np.where(scales <= ordered[gaps[-1]], ordered[gaps[-1]], ordered[-1]))


def class_scores(output: Array) -> Array | None:
    """As [batch, classes], if it is that apart from trailing axes of extent 1."""
    is_flat = output.ndim > 1 and output.shape[1] > 1 and 0 < output.size == output.shape[0] * output.shape[1]
    return output.reshape(output.shape[:2]) if is_flat and output.dtype.kind not in "OU" else None


def _top1_agreement(ours: Array, reference: Array) -> float | None:
    return None if class_scores(ours) is None else float(np.mean(ours.argmax(1) == reference.argmax(1)))


def weak_evidence(first: Array, second: Array) -> str | None:
    """Why a reference's outputs for two random inputs make a poor test, if they do."""
    if not first.size and not second.size:
        return "is empty"
    if first.dtype.kind != "f" or first.size < 2 or first.shape != second.shape or not np.isfinite(first).all():
        return None
    if np.abs(first - second).max() <= 1e-4 * np.abs(first).max():
        return "barely depends on the input"
    if first.min() >= 0 and first.max() <= 1 and np.minimum(first, 1 - first).max() < 1e-3:
        return "is saturated at 0 or 1"
    return None
