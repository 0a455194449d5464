"""Runs the plain kernels on small arrays. They use no vectors, local memory or barriers, and serve every shape."""

from dataclasses import replace

import numpy as np

from netconv.base.errors import DeviceError, OutOfMemoryError
from netconv.ir.types import Array
from netconv.kernels.core.formula import RESULT, Output, computed_type
from netconv.kernels.core.problems import Elementwise, MatMul, Problem
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import ElementwiseKernel
from netconv.kernels.gemm.gemm_plain import PlainGemm
from netconv.runtime.checking.alone import run_alone
from netconv.runtime.checking.operands import Index, Operands
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.schedule import Task
from netconv.runtime.compiler.selection import Candidate, Choice
from netconv.runtime.device.devices import Device

_LONGEST_SUM = 8192  # of one work-item, since a desktop's driver ends a launch after about 2 s


class NoReferenceError(DeviceError):
    """The plain kernels fail on this driver, so they say nothing about another kernel."""


class PlainKernels:
    def __init__(self, device: Device, target: Target) -> None:
        self._device, self._target = device, replace(target, lanes=1)

    def product(self, a: Array, b: Array) -> Array:
        """Multiplies [batch, M, K] by [batch, K, N]. Both are float32, or both are int32."""
        (batch, rows, k), columns = a.shape, b.shape[-1]
        parts = ceil_div(k, _LONGEST_SUM)
        a_parts, b_parts = (_in_parts(each, parts) for each in (a, b.swapaxes(1, 2)))
        output = Output(View.empty((batch, parts, rows, columns), a.dtype))
        problem = MatMul(output, View.constant(a_parts), View.constant(b_parts).move(-1, -2))
        sums: Array = self._run(PlainGemm(), problem).sum(1, a.dtype)
        # A wrong reference would turn every right kernel down, and then take their place.
        first_rows = a[:, :1] @ b
        if (np.abs(sums[:, :1] - first_rows) > 1e-3 * (np.abs(a[:, :1]) @ np.abs(b))).any():
            raise NoReferenceError("gemm_plain gives wrong results itself")
        return sums

    def epilogue(self, output: Output, operands: Operands, index: Index, results: Array) -> Array:
        """Returns what the output's expression makes of the results at these positions, before it is stored as half."""
        dtype = computed_type(output.view.dtype)
        if output.expression is RESULT and results.dtype == dtype:
            return results

        def flat(values: Array) -> View:
            return View.constant(np.broadcast_to(values, results.shape).astype(computed_type(values.dtype)).ravel())

        gathered = [flat(operands.at(view, index)) for view in output.views[1:]]
        applied = output.with_views([View.empty((results.size,), dtype), *gathered]).of(flat(results))
        return self._run(ElementwiseKernel(), Elementwise(applied)).reshape(results.shape)

    def _run(self, variant: Variant[MatMul] | Variant[Elementwise], problem: Problem) -> Array:
        choice = Choice(Candidate(variant, (), 0))
        task = Task(LayerWork(variant.name, "", "EXECUTED"), problem, choice, choice.launches(problem, self._target))
        try:
            return run_alone(task, {}, self._device).reshape(problem.output.shape)
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            raise NoReferenceError(f"a plain kernel does not run: {str(error).rstrip('.')}") from error


def _in_parts(rows: Array, parts: int) -> Array:
    """Cuts [batch, row, K] into [batch, part, row, K / parts], with zeros after the end."""
    padded = np.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[-1] % parts)))
    return np.ascontiguousarray(padded.reshape(*rows.shape[:2], parts, -1).swapaxes(1, 2))
