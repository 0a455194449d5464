"""Holds one side's outputs against the references', and looks for innocent causes of a mismatch."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from netconv.conversion.original import recorded_source, source_for
from netconv.data.inputs import InputRequest, random_inputs
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.types import Array
from netconv.passes.fold.quantize_weights import rounded_layers
from netconv.passes.fold.relu6_to_relu import RELU6_TO_RELU, substituted_layers
from netconv.peers.choices import Choices
from netconv.peers.exact import exact_torch_runner
from netconv.peers.onnx_edits import nested_nodes
from netconv.peers.pytorch import TorchModel, torch_reference
from netconv.peers.runner import Reference
from netconv.validation.choices import random_layers
from netconv.validation.metrics import Comparison, compare, weak_evidence
from netconv.validation.quantized import is_judged_in_steps
from netconv.validation.references import onnx_reference
from netconv.validation.results import ReferenceResult, Substitution, Validation

log = logging.getLogger(__name__)

_AS_FAR = 10  # a factor within which two distances count as alike
_ANOTHER_ORDER = "Some scores are equal within the tolerance, so the reference took those in netconv's order."
_ROUNDED_WEIGHTS = (
    "--quantize-weights changes results. Give the error that you accept as --tolerance, and add --blame to find the "
    "layers that must stay float for it."
)
_OTHER_DRAWS = (
    "The reference makes random draws of its own. Give inputs that turn the model's noise off, if it has such."
)


class Judge:
    def __init__(
        self, model: Model, request: InputRequest, inputs: dict[str, Array], ours: dict[str, Array], tolerance: float
    ) -> None:
        if not math.isfinite(tolerance):
            raise NetconvError(f"--tolerance must be a finite number, not {tolerance}.")
        self._model, self._request, self._inputs, self._ours, self._tolerance = model, request, inputs, ours, tolerance
        self._first_overflow: str | None = None
        self._expected: dict[str, list[Array]] = {}  # by engine
        self._exact: dict[str, list[Array]] = {}  # only after a mismatch
        self.judged_exactly: list[str] = []
        self.choices = Choices()  # netconv's, which the ONNX reference follows

    def _compare(self, ours: Sequence[Array], expected: Sequence[Array]) -> list[Comparison]:
        return [compare(*named_pair, self._tolerance) for named_pair in zip(self._ours, ours, expected, strict=True)]

    def _outputs(self, reference: Reference, inputs: Mapping[str, Array]) -> list[Array]:
        return reference.run_in_pieces(inputs, [output.shape for output in self._ours.values()])

    def _agree(self, ours: Sequence[Array], expected: Sequence[Array]) -> bool:
        return all(comparison.passed for comparison in self._compare(ours, expected))

    def _source(self, path: Path, *, exact: bool = False) -> Reference:
        return source_following(self.choices, path, list(self._ours), exact=exact)

    def _in_our_order(self, path: Path) -> list[Array] | None:
        """The source's outputs if it orders equal scores as netconv does, provided that they then agree."""
        return None

    def against(self, torch: TorchModel | None, onnx: Path | None) -> Validation:
        references = []
        if torch:
            reference = torch_reference(torch)
            exact = replace(reference, run=exact_torch_runner(reference.run))
            references.append(self._judge("torch", torch.spec, reference, lambda: exact))
        if onnx:
            reference = self._source(onnx)
            exactly, retried = partial(self._source, onnx, exact=True), partial(self._in_our_order, onnx)
            references.append(self._judge("onnx", str(onnx), reference, exactly, retried))
        notices = [
            f"The rounding of the {engine} reference's own sums exceeds the tolerance, so they were made in float64."
            for engine in self.judged_exactly
        ]
        notices += [_ANOTHER_ORDER] * bool(self.choices.scores)
        unshared = references[:-1] if self.choices.draws else references
        if random_layers(self._model) and not all(result.passed for result in unshared):
            notices.append(_OTHER_DRAWS)
        if rounded_layers(self._model) and not all(result.passed for result in references):
            notices.append(_ROUNDED_WEIGHTS)
        if not self._request.is_given and not self.choices.layers:
            notices += self._weaknesses(reference, self._expected[references[-1].engine])
        passed, overflow = all(result.passed for result in references), self._first_overflow
        return Validation(passed, self._tolerance, references, self._substitution(onnx), notices, overflow)

    def _judge(
        self,
        engine: str,
        label: str,
        reference: Reference,
        exact: Callable[[], Reference],
        in_our_order: Callable[[], list[Array] | None] = lambda: None,
    ) -> ReferenceResult:
        """On a mismatch, equal scores may be the cause. Or else a more exact reference shows which side is off."""
        ours, expected = list(self._ours.values()), self._outputs(reference, self._inputs)
        if len(expected) != len(ours):
            raise NetconvError(f"{label} gives {len(expected)} outputs, and the model has {len(ours)}.")
        self._expected[engine] = expected = expected if self._agree(ours, expected) else in_our_order() or expected
        if not self._agree(ours, expected) and not is_judged_in_steps(self._model):
            with contextlib.suppress(NetconvError):
                self._exact[engine] = self._outputs(exact(), self._inputs)
                if self._agree(ours, self._exact[engine]):
                    self._expected[engine] = self._exact[engine]
                    self.judged_exactly.append(engine)
        return ReferenceResult(engine, label, self._compare(ours, self._expected[engine]))

    def own_error(self) -> list[Comparison] | None:
        """The ONNX reference's distance from its more exact self, if that is about as large as netconv's from it."""
        if "onnx" not in self._exact:
            return None
        ours, theirs = (self._compare(x, self._expected["onnx"]) for x in ([*self._ours.values()], self._exact["onnx"]))
        failing = [(our.mean_error, their) for our, their in zip(ours, theirs, strict=True) if not our.passed]
        is_alike = all(
            error is not None and not their.passed and error <= _AS_FAR * (their.mean_error or 0)
            for error, their in failing
        )
        return theirs if failing and is_alike else None

    def _weaknesses(self, reference: Reference, expected: Sequence[Array]) -> list[str]:
        shapes = {name: array.shape for name, array in self._inputs.items()}
        others = self._outputs(reference, random_inputs(self._model, shapes, self._request.seed + 1))
        return [
            f"On random input, the reference's {name!r} {weakness}. Give real data with --input."
            for name, first, second in zip(self._ours, expected, others, strict=True)
            if (weakness := weak_evidence(first, second))
        ]

    def _substitution(self, onnx: Path | None) -> Substitution | None:
        if not (layers := substituted_layers(self._model)):
            return None
        try:
            onnx = onnx or recorded_source(self._model)
        except NetconvError as error:
            log.warning(f"The effect of {RELU6_TO_RELU.name} cannot be told apart from numerical error. {error}")
            return None
        original = self._expected.get("onnx") or self._outputs(self._source(onnx), self._inputs)
        clipped = {tensor for name in layers for tensor in self._model.source_layers[name].tensors}
        proto = self.choices.impose(source_for(onnx, list(self._ours), inside=clipped | self.choices.layers))
        for node in nested_nodes(proto.graph.node):
            if node.op_type == "Clip" and node.output[0] in clipped:
                node.op_type = "Relu"
                del node.input[1:], node.attribute[:]
        substituted = self._outputs(onnx_reference(proto, onnx), self._inputs)
        numerical = self._compare(list(self._ours.values()), substituted)
        return Substitution(layers, self._compare(substituted, original), numerical)


def source_following(choices: Choices, path: Path, outputs: Sequence[str], *, exact: bool = False) -> Reference:
    return onnx_reference(choices.impose(source_for(path, outputs, inside=choices.layers)), path, exact=exact)
