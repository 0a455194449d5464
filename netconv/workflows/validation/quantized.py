"""Compares a quantized model. Correct engines can round a value near a tie differently, and the difference spreads.

So each layer is fed the reference's own inputs, and may differ from it only as rounding explains. The outputs are
compared with those of the same graph without rounding, and must be about as close to them as the reference's are.
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import onnx

from netconv.analysis.dependence import independent_tensors
from netconv.base.errors import NetconvError
from netconv.ir.fusion_check import split_at_quantized
from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.ops.quantization import WRITES_QUANTIZED
from netconv.ir.types import Array
from netconv.peers.dequantized import UNROUNDED, add_unrounded, nudge
from netconv.runtime.compiler.lowering.segment import Probe
from netconv.runtime.inspection.inspector import Inspector
from netconv.workflows.validation.layers import Diagnosis, LayerComparison
from netconv.workflows.validation.lossy import lossy_passes
from netconv.workflows.validation.metrics import Comparison, compare, is_float
from netconv.workflows.validation.references import SourceGraph
from netconv.workflows.validation.tolerances import DEFAULT_TOLERANCES

# A value is near a tie within this share of a step, or within float32's error on the largest value, if that is more.
_NEAR_A_TIE = 0.05
_FLOAT32_ERROR = 2e-5
_SHARE_OF_A_WIDER_TOLERANCE = 0.1  # takes the place of float32's error
# Up to this many quantizers inside one group are nudged in all combinations of directions.
_MOST_COMBINED = 3
_AS_FAR = 2
_FEW_VALUES = 64  # among fewer, the reference may be close to the unrounded graph by chance


@dataclass(frozen=True)
class Distance:
    """How far an output is from that of the graph without rounding, as a relative root mean square."""

    name: str
    ours: float
    reference: float
    passed: bool


@dataclass(frozen=True)
class Rounding:
    outputs: list[Distance]  # empty if the graph does not run without rounding
    layers: int  # that were compared
    differing_share: float  # of the quantized values, in the layer where it is largest


def needs_quantized_comparison(model: Model) -> bool:
    """Whether the model rounds its data to integers, and no pass has changed its results on purpose."""
    rounded = {layer.inputs[0] for layer in model.operations() if layer.op in WRITES_QUANTIZED}
    if not rounded or lossy_passes(model):
        return False
    return not rounded <= independent_tensors(model)


def _nudged(steps: Mapping[str, float], proto: onnx.ModelProto) -> None:
    nudge(proto, steps)
    add_unrounded(proto, are_read=False)


class QuantizedComparison(LayerComparison):
    def __init__(
        self, inspector: Inspector, source: SourceGraph, inputs: Mapping[str, Array], tolerance: float
    ) -> None:
        self._shares = [0.0]
        super().__init__(inspector, source, inputs, tolerance)
        self._fused_fault = self._first_fused_fault()
        if fault := self._fused_fault:
            self._errors[fault.name] = replace(self._errors[fault.name], isolated=fault)

    def _compared_groups(self) -> Iterable[list[Operation]]:
        """Fused convolutions are compared apart, since a tie that is rounded between them moves many results."""
        return (part for group in super()._compared_groups() for part in split_at_quantized(group))

    def _first_fused_fault(self) -> Comparison | None:
        """Compares the fused convolutions with their own layers run apart. Both sum exactly, so they must agree."""
        stored = {name for group in super()._compared_groups() for name in group[-1].outputs} & self._groups.keys()
        fused = self._inspector.probe(self._inputs, Probe(stored)) if len(stored) < len(self._groups) else {}
        comparisons = (compare(n, fused[n], self._ours[n], self._tolerance) for n in self._errors if n in fused)
        return next((comparison for comparison in comparisons if not comparison.passed), None)

    def _compare_alone(self, name: str, ours: Array) -> Comparison:
        plain, expected = super()._compare_alone(name, ours), self.expected[name]
        if plain.passed or ours.shape != expected.shape or expected.dtype.kind in "OU":
            return plain
        if name in self._unrounded:
            self._shares.append(float(np.mean(ours != expected)))
        own = self._unrounded.get(name, expected)
        problem = self._problem(name, ours, own, own)
        if problem and name in self._inner_quantizers:
            problem = self._problem(name, ours, *self._bounds[name])
        return replace(plain, passed=not problem, problem=problem)

    def _problem(self, name: str, ours: Array, low: Array, high: Array) -> str:
        """What is wrong with a result that should lie between `low` and `high`. For integers, these are unrounded."""
        if is_float(ours):
            return compare(name, ours, np.clip(ours, low, high).astype(ours.dtype), self._tolerance).problem
        values = ours.astype(np.float64)
        error = np.abs(values - np.clip(values, low, high))
        wrong = error > 0.5 + (self._slack(name) if name in self._unrounded else 0)
        if not wrong.any():
            return ""
        return f"{wrong.sum():,} values are off by more than rounding explains, by up to {error[wrong].max():.1f} steps"

    def _slack(self, name: str) -> float:
        """How near to a tie, in steps, a quantizer may round either way."""
        is_usual = self._tolerance <= DEFAULT_TOLERANCES["fp32"]
        share = _FLOAT32_ERROR if is_usual else _SHARE_OF_A_WIDER_TOLERANCE * self._tolerance
        return max(_NEAR_A_TIE, share * float(np.abs(np.nan_to_num(self._unrounded[name])).max(initial=0)))

    @cached_property
    def _unrounded(self) -> dict[str, Array]:
        """What each quantizer of the source gives before it rounds."""
        names = [name + UNROUNDED for name in self._source.producers]
        values = self._source.values(self._inputs, names, partial(add_unrounded, are_read=False))
        return {name.removesuffix(UNROUNDED): array for name, array in values.items()}

    @cached_property
    def _inner_quantizers(self) -> dict[str, list[str]]:
        """By compared tensor: the quantizers that lie between it and the compared tensors before it."""
        by_layer = {self._source.producers[name]: name for name in self._unrounded if name not in self.expected}
        behind = {name: self._source.layers_behind(name, self.expected) for name in self.expected}
        return {
            name: inner
            for name, layers in behind.items()
            if (inner := [by_layer[layer] for layer in sorted(layers & by_layer.keys())])
        }

    @cached_property
    def _bounds(self) -> dict[str, tuple[Array, Array]]:
        """The least and the most that the reference gives, whichever way its inner quantizers round near ties."""
        groups = self._inner_quantizers
        bits = {name: place % _MOST_COMBINED for inner in groups.values() for place, name in enumerate(inner)}
        wanted = {name + UNROUNDED if name in self._unrounded else name: name for name in groups}
        bounds = {name: (self._unrounded.get(name, self.expected[name]),) * 2 for name in groups}
        for directions in range(2 << max(bits.values())):
            steps = {name: self._slack(name) * (1 if directions >> bit & 1 else -1) for name, bit in bits.items()}
            found = self._source.values(self._inputs, wanted, partial(_nudged, steps), self.expected)
            for key, values in found.items():
                low, high = bounds[wanted[key]]
                if values.shape == low.shape:
                    bounds[wanted[key]] = np.minimum(low, values), np.maximum(high, values)
        return bounds

    def rounding(self, outputs: Mapping[str, Array]) -> Rounding:
        distances = []
        with contextlib.suppress(NetconvError):
            rounded = self._source.values(self._inputs, outputs)
            exact = self._source.values(self._inputs, outputs, partial(add_unrounded, are_read=True))
            distances = [
                self._distance(name, ours, rounded[name], exact[name])
                for name, ours in outputs.items()
                if name in exact
                and exact[name].dtype.kind == "f"
                and ours.shape == rounded[name].shape == exact[name].shape
            ]
        return Rounding(distances, len(self.layers), max(self._shares))

    def is_within_rounding(self, rounding: Rounding, outputs: Mapping[str, Array]) -> bool:
        """Whether rounding explains every difference. An output that is no compared layer or float must agree."""
        agreeing = {distance.name for distance in rounding.outputs if distance.passed}
        uncompared = outputs.keys() - self._errors.keys() - agreeing
        expected = self._source.values(self._inputs, uncompared) if uncompared else {}
        return (
            all(layer.isolated.passed for layer in self.layers)
            and len(agreeing) == len(rounding.outputs)
            and all(n in expected and compare(n, outputs[n], expected[n], self._tolerance).passed for n in uncompared)
        )

    def _distance(self, name: str, ours: Array, reference: Array, exact: Array) -> Distance:
        finite = np.isfinite(exact)
        size = np.linalg.norm(exact[finite]) or 1
        near, far = (
            float(np.linalg.norm(x[finite] - exact[finite].astype(np.float64)) / size) for x in (ours, reference)
        )
        # The distance of a few values is unreliable, so it is enough that the layer which wrote them was compared.
        is_checked = finite.sum() < _FEW_VALUES and name in self._errors and np.array_equal(ours, self._ours[name])
        is_alike = is_checked or near <= far * _AS_FAR
        return Distance(name, near, far, bool(is_alike or compare(name, ours, reference, self._tolerance).passed))

    def diagnose(self) -> Diagnosis | None:
        if (suspect := next((layer for layer in self.layers if not layer.isolated.passed), None)) is None:
            return None
        opening = f"Layer {suspect.name!r} is the first to diverge: {suspect.isolated.problem}"
        if suspect.isolated is self._fused_fault:
            return self._kernel_diagnosis(suspect, opening, "its layers give other values when they run apart")
        if self._working_kernel(suspect):
            return self._kernel_diagnosis(suspect, opening, "another one gets it right")
        explanation = (
            f"{opening}. No other kernel fixes it, so the model or its source was edited, or a pass or the import is "
            "at fault. --blame tries the passes."
        )
        return Diagnosis("import", suspect.name, explanation)
