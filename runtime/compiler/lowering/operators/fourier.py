"""DFT and STFT, as products with the transform's matrix. That suits the short frames of audio."""

from dataclasses import replace

import numpy as np

from netconv.analysis.bound import Step
from netconv.base.errors import UnsupportedError
from netconv.ir.types import FLOAT32, Array
from netconv.kernels.core.formula import Output, times
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.products import multiply

LONGEST_TRANSFORM = 4096


def _matrix(samples: int, parts: int, bins: int, length: int, *, inverse: bool, is_real: bool) -> Array:
    """Returns the transform's matrix: [sample, real or imaginary] by [bin, real or imaginary]."""
    cycles = np.outer(np.arange(samples), np.arange(bins)) % length / length
    basis = np.exp(2j * np.pi * cycles) / length if inverse else np.exp(-2j * np.pi * cycles)
    if is_real:  # half a spectrum: each bin also stands for its mirror image
        basis[1 : (length + 1) // 2] *= 2
    rows = np.stack([basis, 1j * basis][:parts], axis=1)
    return np.stack([rows.real] if is_real else [rows.real, rows.imag], axis=-1).astype(FLOAT32)


def _transform(builder: Builder, step: Step, x: View, axis: int, length: int) -> None:
    """Transforms x, whose last axes are [sample, real or imaginary]. The result has its bins along `axis`."""
    if length > LONGEST_TRANSFORM:
        raise step.operation.error(f"transforms longer than {LONGEST_TRANSFORM} are not supported.", UnsupportedError)
    inverse = bool(step.attrs.get("inverse"))
    bins, out_parts = step.result.shape[axis], step.result.shape[-1]
    is_real = inverse and bool(step.attrs["onesided"])
    x = x.slice(-2, 0, min(x.shape[-2], length // 2 + 1 if is_real else length))
    outer = x.shape[:-2]
    samples, parts, bins, length = map(int, (*x.shape[-2:], bins, length))
    key = ("fourier", samples, parts, bins, length, inverse, is_real)
    shape = (samples * parts, bins * out_parts)
    matrix = View.constant(np.zeros(()), key).derive(
        key, shape, lambda _: _matrix(samples, parts, bins, length, inverse=inverse, is_real=is_real)
    )
    result = View.empty((*outer, shape[1]))
    multiply(builder, Output(result), builder.reshape(builder.widen(x), (*outer, shape[0])), matrix)
    builder.store(step.result, result.split(-1, bins, out_parts).move(-2, axis))


def _dft(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    (axis,) = step.integers(2) or [-2]
    is_real = step.attrs["inverse"] and step.attrs["onesided"]
    (length,) = step.integers(1) or [step.result.shape[axis] if is_real else x.shape[axis]]
    _transform(builder, step, x.move(axis, -2), axis, length)


def _stft(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    (hop,) = step.integers(1)
    x = x.unsqueeze(2) if x.rank == 2 else x
    window = builder.view(step.input(2)) if step.input(2) else None
    (length,) = step.integers(3) or [window.size if window else x.shape[1]]
    batch, count = step.result.shape[:2]
    if hop < 1 or (count - 1) * hop + length > x.shape[1]:
        raise ShapeError(f"frames of {length}, {hop} apart, do not fit a signal of {x.shape[1]}")
    frames = replace(
        x, shape=(batch, count, length, x.shape[2]), strides=(x.strides[0], hop * x.strides[1], *x.strides[1:])
    )
    if window:
        frames = builder.scratch(times(frames, window.unsqueeze(1)), frames.shape, range(4))
    _transform(builder, step, frames, 2, length)


LOWERINGS: dict[str, Lowering] = {"DFT": _dft, "STFT": _stft}
