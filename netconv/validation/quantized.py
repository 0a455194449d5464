"""Judges a quantized model. Two sound engines round a value near a tie differently, and that step then spreads.

So each layer is fed the reference's own inputs, and may differ from it only as rounding explains. The whole model is
held against the same graph without rounding, beside the reference's own distance from that.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.operation import Operation
from netconv.model.ops.quantization import PICKING, QUANTIZE, WRITES_CODES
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
# A rounding inside a fused group may go the other way for this share of its results, and of one channel's.
_RARELY, _RARELY_IN_A_CHANNEL, _BY_CHANCE = 0.005, 0.2, 3
_STEEPEST = 2  # how much the rest of such a group may magnify that step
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
    add_unrounded(proto.graph, are_read=are_read)


class QuantizedComparison(LayerComparison):
    def __init__(
        self, engine: Engine, path: Path, choices: Choices, inputs: Mapping[str, Array], tolerance: float
    ) -> None:
        self._shares = [0.0]
        super().__init__(engine, SourceGraph(path, engine.model, choices, edit=_with_unrounded), inputs, tolerance)

    @cached_property
    def _unrounded(self) -> dict[str, Array]:
        codes = [name + UNROUNDED for name, values in self.expected.items() if values.dtype.kind in "iu"]
        return self._source.values(self._inputs, codes) if codes else {}

    @cached_property
    def _writers(self) -> dict[str, Operation]:
        return {name: layer for layer in self._engine.model.operations() for name in layer.outputs}

    def _compare_alone(self, name: str, ours: Array) -> Comparison:
        plain, expected = super()._compare_alone(name, ours), self.expected[name]
        if plain.passed or plain.max_error is None:
            return plain
        ours, step, inner_steps = ours.astype(np.float64), *self._steps(name)
        if (unrounded := self._unrounded.get(name + UNROUNDED)) is not None:
            self._shares.append(float(np.mean(ours != expected)))
            excess = np.abs(ours - unrounded) - 0.5 - self._tolerance * np.ptp(unrounded) / 2
        elif expected.dtype.kind == "f":
            excess, step = np.abs(ours - expected) - self._tolerance * np.abs(expected).max(), 1
        else:
            excess = np.abs(ours - expected) - (name not in self._source.outermost)  # a body shows no unrounded values
        wrong = excess > 0
        if expected.dtype.kind == "f" and not wrong.any():
            return plain
        if not wrong.any() or (excess.max() * step <= _STEEPEST * inner_steps and _is_rare(wrong)):
            return replace(plain, passed=True, problem="")
        if expected.dtype.kind == "f":
            return plain
        most = int(np.abs(ours - expected).max())
        return replace(
            plain, problem=f"{wrong.sum():,} codes are off by more than rounding explains, by up to {most} steps"
        )

    def _steps(self, name: str) -> tuple[float, float]:
        """The scale of a tensor's codes, and the sum of the others on the way to it from compared tensors."""
        last = self._writers[name]
        own = {name, *(last.inputs if last.op in PICKING else ())}
        pending, scales = [name], dict[str, float]()
        while pending:
            if (tensor := pending.pop()) not in scales and (layer := self._writers.get(tensor)):
                scales[tensor] = self._scale(layer)
                pending += (read for read in layer.inputs if read not in self.expected)
        inner = sum(scale for tensor, scale in scales.items() if tensor not in own)
        return max(scales.get(tensor, 0) for tensor in own) or 1, inner

    def _scale(self, layer: Operation) -> float:
        """That a layer rounds to, if it does."""
        position = 1 if layer.op == QUANTIZE else 6
        scales = self._constants.get("".join(layer.inputs[position : position + 1]))
        return float(np.abs(scales).max()) if layer.op in WRITES_CODES and scales is not None else 0

    @cached_property
    def _constants(self) -> dict[str, Array]:
        return self._engine.model.constants()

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
        return self._graph_diagnosis(suspect, opening)


def _is_rare(wrong: Array) -> bool:
    """Neither frequent, nor gathered in a channel."""
    for axis in {1, wrong.ndim - 1} if wrong.ndim > 1 else ():
        counts = wrong.sum(tuple(other for other in range(wrong.ndim) if other != axis))
        if counts.max() > max(_BY_CHANCE, _RARELY_IN_A_CHANNEL * wrong.size / len(counts)):
            return False
    return bool(wrong.sum() <= max(_BY_CHANCE, _RARELY * wrong.size))
