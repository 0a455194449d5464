"""Judges a quantized model. Two sound engines round a value near a tie differently, and that step then spreads.

So each layer is fed the reference's own inputs, and may differ from it only as rounding explains. The whole model is
held against the same graph without rounding, beside the reference's own distance from that.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import onnx

from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.operation import Operation
from netconv.model.ops.quantization import RESCALING, WRITES_CODES
from netconv.model.ops.table import ELEMENTWISE
from netconv.model.types import Array
from netconv.passes.fold.quantize_weights import rounded_layers
from netconv.passes.fold.relu6_to_relu import substituted_layers
from netconv.peers.choices import Choices
from netconv.peers.dequantized import UNROUNDED, add_unrounded, spell_out
from netconv.runtime.engine import Engine
from netconv.validation.layers import Diagnosis, LayerComparison
from netconv.validation.metrics import Comparison, compare
from netconv.validation.references import SourceGraph

_SPELLINGS = ("Quantiz", "QLinear", "QGemm", "Integer", "NBits")  # in an operator's name
# Inside a fused group, a value within this share of a step from a tie may round the other way. The group's result
# may then be off by the second share of its range.
_NEAR_A_TIE, _AFTER_A_TIE = 0.02, 0.1
_SATURATED = (-32768.5, -128.5, -0.5, 127.5, 255.5, 32767.5, 65535.5)  # what such codes are before rounding
_AS_FAR = 2


@dataclass(frozen=True)
class Distance:
    """Of one output from that of the graph without rounding: root mean squares, relative to that output's own."""

    name: str
    ours: float
    reference: float
    passed: bool


@dataclass(frozen=True)
class Rounding:
    outputs: list[Distance]  # empty if the graph does not run without rounding
    layers: int  # that were compared
    differing_share: float  # of the codes, in the layer where it is largest


def is_judged_in_steps(model: Model) -> bool:
    """The source is quantized, and no pass has changed its results on purpose."""
    is_quantized = any(word in layer.type for layer in model.source_layers.values() for word in _SPELLINGS)
    return is_quantized and not rounded_layers(model) and not substituted_layers(model)


def _with_unrounded(proto: onnx.ModelProto, *, are_read: bool = False) -> None:
    spell_out(proto)
    add_unrounded(proto, are_read=are_read)


class QuantizedComparison(LayerComparison):
    def __init__(
        self, engine: Engine, path: Path, choices: Choices, inputs: Mapping[str, Array], tolerance: float
    ) -> None:
        self._shares = [0.0]
        super().__init__(engine, SourceGraph(path, engine.model, choices, edit=_with_unrounded), inputs, tolerance)

    @cached_property
    def _unrounded(self) -> dict[str, Array]:
        inner = (name for name, layer in self._writers.items() if layer.op in WRITES_CODES)
        compared = (name for name, values in self.expected.items() if values.dtype.kind in "iu")
        names = {name + UNROUNDED for name in (*inner, *compared) if name in self._source.producers}
        return {name.removesuffix(UNROUNDED): x for name, x in self._source.values(self._inputs, names).items()}

    @cached_property
    def _writers(self) -> dict[str, Operation]:
        return {name: layer for layer in self._engine.model.operations() for name in layer.outputs}

    def _compare_alone(self, name: str, ours: Array) -> Comparison:
        plain, expected = super()._compare_alone(name, ours), self.expected[name]
        if plain.passed or plain.max_error is None:
            return plain
        ours, is_float = ours.astype(np.float64), expected.dtype.kind == "f"
        error = np.abs(ours - expected)
        if (unrounded := self._unrounded.get(name)) is not None:
            self._shares.append(float(np.mean(error > 0)))
            wrong = np.abs(ours - unrounded) > 0.5 + self._tolerance * np.ptp(unrounded) / 2
        else:
            wrong = error > self._tolerance * np.abs(expected).max() * is_float
        excused = self._follows_a_tie(name) & (
            error <= max(_AFTER_A_TIE * np.ptp(expected.astype(float)), 2 * (not is_float))
        )
        if is_float:
            rest = super()._compare_alone(name, np.where(excused, expected, ours).astype(expected.dtype))
            return replace(plain, passed=rest.passed, problem=rest.problem)
        if not (wrong := wrong & ~excused).any():
            return replace(plain, passed=True, problem="")
        problem = (
            f"{wrong.sum():,} codes are off by more than rounding explains, by up to {error[wrong].max():.0f} steps"
        )
        return replace(plain, problem=problem)

    def _follows_a_tie(self, name: str) -> Array:
        """Which elements are computed from a value near a tie that is rounded on the way from the compared tensors."""
        layer, nowhere = self._writers.get(name), np.zeros((), bool)
        if layer is None or layer.op not in (*ELEMENTWISE, *RESCALING, "Concat"):
            return nowhere
        parts = []
        for read in layer.inputs[: 1 if layer.op in RESCALING else None]:
            part = np.zeros(self.expected[read].shape, bool) if read in self.expected else self._follows_a_tie(read)
            if read not in self.expected and (unrounded := self._unrounded.get(read)) is not None:
                is_saturated = np.isin(unrounded, _SATURATED)
                part = part | (np.abs(unrounded % 1 - 0.5) < _NEAR_A_TIE) & ~is_saturated
            parts.append(part)
        with contextlib.suppress(ValueError):  # they do not line up
            return np.concatenate(parts, layer.attrs["axis"]) if layer.op == "Concat" else reduce(np.logical_or, parts)
        return nowhere

    def rounding(self, outputs: Mapping[str, Array]) -> Rounding:
        model, source, distances = self._engine.model, self._source, []
        unrounded = SourceGraph(source.path, model, source.choices, edit=lambda p: _with_unrounded(p, are_read=True))
        with contextlib.suppress(NetconvError):
            rounded, exact = (graph.values(self._inputs, outputs) for graph in (source, unrounded))
            distances = [
                self._distance(name, ours, rounded[name], exact[name])
                for name, ours in outputs.items()
                if name in exact
                and exact[name].dtype.kind == "f"
                and ours.shape == rounded[name].shape == exact[name].shape
            ]
        return Rounding(distances, len(self.layers), max(self._shares))

    def is_sound(self, rounding: Rounding, outputs: Mapping[str, Array]) -> bool:
        """An output that is neither a compared layer nor a float must simply agree."""
        agreeing = {distance.name for distance in rounding.outputs if distance.passed}
        unjudged = outputs.keys() - self._errors.keys() - agreeing
        expected = self._source.values(self._inputs, unjudged) if unjudged else {}
        return (
            all(layer.isolated.passed for layer in self.layers)
            and len(agreeing) == len(rounding.outputs)
            and all(n in expected and compare(n, outputs[n], expected[n], self._tolerance).passed for n in unjudged)
        )

    def _distance(self, name: str, ours: Array, reference: Array, exact: Array) -> Distance:
        finite = np.isfinite(exact)
        size = np.linalg.norm(exact[finite]) or 1
        near, far = (
            float(np.linalg.norm(x[finite] - exact[finite].astype(np.float64)) / size) for x in (ours, reference)
        )
        # Among few values, the reference may be close by chance.
        is_alike = near <= far * (_AS_FAR + 64 / max(finite.sum(), 1) ** 2)
        return Distance(name, near, far, bool(is_alike or compare(name, ours, reference, self._tolerance).passed))

    def diagnose(self) -> Diagnosis | None:
        if (suspect := next((layer for layer in self.layers if not layer.isolated.passed), None)) is None:
            return None
        opening = f"Layer {suspect.name!r} is the first to diverge: {suspect.isolated.problem}"
        if self._sound_kernel(suspect):
            return self._kernel_diagnosis(suspect, opening, "another one gets it right")
        explanation = (
            f"{opening}. No other kernel mends it, so the model or its source was edited, or a pass or the import is "
            "at fault. --blame tries the passes."
        )
        return Diagnosis("import", suspect.name, explanation)
