"""Compares each layer with the source, with the fusions left on, and diagnoses the first layer that differs."""

import contextlib
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from netconv.base.errors import NetconvError
from netconv.formats.onnx.message import to_onnx
from netconv.ir.fusion import head_of
from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.ops.table import ELEMENTWISE, LINEAR, VIEWS
from netconv.ir.records import DecisionJson
from netconv.ir.types import FLOAT16, Array
from netconv.passes.fold.relu6_to_relu import substituted_layers
from netconv.passes.registry import changes_graph
from netconv.peers.bodies import open_bodies
from netconv.peers.dequantized import compute_in_floats
from netconv.peers.onnx_edits import select_outputs
from netconv.runtime.compiler.lowering.segment import Probe
from netconv.runtime.compiler.schedule import ScheduledLayer
from netconv.runtime.compiler.selection import candidates
from netconv.runtime.inspection.inspector import Inspector
from netconv.workflows.validation.metrics import Comparison, compare, is_float, underflows
from netconv.workflows.validation.references import SourceGraph, onnx_reference

_WELL_WITHIN = 0.1
# Float16 loses digits below 1,024 of its least steps, and the next layer's result may be much smaller than its input.
_ENOUGH_STEPS = 16 * 1024
_COMPUTING = LINEAR | ELEMENTWISE  # any other result may share its memory with an input, and must follow that

Culprit = Literal["export", "import", "pass", "kernel", "precision", "reference", "rounding"]


@dataclass(frozen=True)
class LayerError:
    name: str
    type: str
    members: list[str]  # the source layers whose work it does
    cumulative: Comparison  # in a normal run
    isolated: Comparison  # fed the reference's inputs


@dataclass(frozen=True)
class Diagnosis:
    """What is at fault for a mismatch."""

    stage: Culprit  # `validate --json` prints it under this name
    layer: str | None
    explanation: str
    kernel: str = ""
    rewrites: list[DecisionJson] = field(default_factory=list)


@dataclass(frozen=True)
class Clipping:
    """How far the reference's values exceed the bound of a replaced ReLU6."""

    name: str
    share_above_6: float
    largest: float


class LayerComparison:
    """Compares the layers of one run. A fused group counts as one layer, since only its last value is stored."""

    def __init__(
        self, inspector: Inspector, source: SourceGraph, inputs: Mapping[str, Array], tolerance: float
    ) -> None:
        self._inspector, self._source, self._inputs, self._tolerance = inspector, source, inputs, tolerance
        self._groups = {
            name: group for group in self._compared_groups() for name in group[-1].outputs if name in source.producers
        }
        self._ours = inspector.probe(inputs, Probe(self._groups.keys()))
        self.expected = source.values(inputs, self._ours.keys())
        self._expected_alone = self._results_of_source(self.expected)
        isolated = self._isolated(inspector)
        self._errors = {name: self._error(name, isolated) for name in self._groups if name in self.expected}
        for alone in self._on_larger_values():
            layer = self._errors[alone.name]
            worse = max(layer.isolated, alone, key=lambda each: (not each.passed, each.distance))
            self._errors[alone.name] = replace(layer, isolated=worse)

    def _compared_groups(self) -> Iterable[list[Operation]]:
        return self._inspector.model.all_layers()

    def _isolated(self, inspector: Inspector) -> dict[str, Array]:
        return inspector.probe(self._inputs, Probe(self.expected.keys(), self.expected))

    def _results_of_source(self, fed: Mapping[str, Array]) -> dict[str, Array]:
        """The reference's result for each layer that reads these values.

        ONNX Runtime shows a tensor as float16, but may pass it on unrounded. So it must be fed those too.
        """
        halves = {name: array for name, array in fed.items() if array.dtype == FLOAT16}
        return {**fed, **self._source.values(self._inputs, fed.keys(), fed=halves)} if halves else dict(fed)

    def _on_larger_values(self) -> list[Comparison]:
        """Compares the layers again with random values where float16 underflows, since zeros hide a reader's faults."""
        generator = np.random.default_rng(0)
        larger = {
            name: generator.random(array.shape).astype(FLOAT16)
            for name, array in self.expected.items()
            if underflows(array, _ENOUGH_STEPS) and any(layer.op in _COMPUTING for layer in self._groups[name])
        }
        if not larger:
            return []
        fed = self._source.values(self._inputs, self.expected.keys(), fed=larger) | larger
        ours, expected = self._inspector.probe(self._inputs, Probe(fed.keys(), fed)), self._results_of_source(fed)
        # The reference feeds only a copy of a branch's or loop's body, so the whole cannot be compared.
        names = [name for name in fed if name in ours and not any(layer.subgraphs for layer in self._groups[name])]
        return [compare(name, ours[name], expected[name], self._tolerance) for name in names]

    def _compare_alone(self, name: str, ours: Array) -> Comparison:
        """Compares the result that a layer gives on the reference's inputs."""
        return compare(name, ours, self._expected_alone[name], self._tolerance)

    def _error(self, name: str, isolated: Mapping[str, Array]) -> LayerError:
        """A layer's two errors. It is missing from `isolated` if the reference's values lead to another branch."""
        head = head_of(self._groups[name])
        ours = self._ours[name]
        so_far = compare(name, ours, self.expected[name], self._tolerance)
        alone = self._compare_alone(name, isolated.get(name, ours))
        if self._source.choices.scores and so_far.passed and not alone.passed:
            # On the reference's scores, a ranking or a comparison can decide a close case unlike both sides did.
            alone = so_far
        return LayerError(head.name, head.op, self._members(name), so_far, alone)

    @property
    def layers(self) -> list[LayerError]:
        return list(self._errors.values())

    def _members(self, tensor: str) -> list[str]:
        folded = self._inspector.model.folded
        return [name for layer in self._groups[tensor] for name in (layer.name, *folded.get(layer.name, ()))]

    def worst_layer_if_all_agree(self) -> LayerError | None:
        """The layer with the largest isolated error, or None unless every layer is well within the tolerance."""
        worst = max(self.layers, key=lambda layer: layer.isolated.distance, default=None)
        return worst if worst and self.agrees() and worst.isolated.distance <= _WELL_WITHIN * self._tolerance else None

    def agrees(self) -> bool:
        """Whether every layer was compared and, fed the reference's inputs, passed."""
        return self._ours.keys() == self._errors.keys() and all(layer.isolated.passed for layer in self.layers)

    def leads_to(self, outputs: Mapping[str, Array]) -> bool:
        """Whether these outputs of a normal run are what the compared layers gave. If not, the layers excuse none."""
        names = outputs.keys() & self._ours.keys()
        return all(compare(name, outputs[name], self._ours[name], self._tolerance).passed for name in names)

    def first_unexercised(self) -> str | None:
        """The first layer with weights whose result is empty on these inputs."""
        weights = {
            name for name, values in self._inspector.model.constants().items() if is_float(values) and values.ndim
        }
        return next(
            (
                error.name
                for name, error in self._errors.items()
                if not self.expected[name].size and any(weights.intersection(x.inputs) for x in self._groups[name])
            ),
            None,
        )

    def first_divergent(self) -> LayerError | None:
        """The first layer that is wrong alone behind the outputs that differ, or else the first whose error shows.

        An error that stays beyond the tolerance up to an output comes before one that fades on the way.
        """
        agreeing = {name for name, layer in self._errors.items() if layer.cumulative.passed}
        outputs = ({tensor.name for tensor in self._inspector.model.graph.outputs} & self._errors.keys()) - agreeing
        reaching = self._layers_behind(outputs, agreeing)
        suspects = [*reaching, *self._layers_behind(outputs)] or self.layers
        return next((layer for layer in suspects if not layer.isolated.passed), reaching[0] if reaching else None)

    def _layers_behind(self, tensors: Iterable[str], boundary: Collection[str] = ()) -> list[LayerError]:
        behind = {layer for name in tensors for layer in self._source.layers_behind(name, boundary)}
        return [layer for name, layer in self._errors.items() if self._source.producers[name] in behind]

    def diagnose(self) -> Diagnosis | None:
        """Finds what is at fault for the first layer that diverges.

        ONNX Runtime runs the optimized graph too. If it differs as netconv does, the kernels are not at fault.
        """
        if (first := self.first_divergent()) is None:
            return None
        suspect = first
        tensor = first.isolated.name
        opening = f"Layer {suspect.name!r} is the first to diverge"
        if first.isolated.passed:
            suspect = max(self._layers_behind([tensor]), key=lambda layer: layer.isolated.distance)
            opening = (
                f"No layer is wrong alone, but their errors add up. {suspect.name!r} has the largest "
                f"({suspect.isolated.distance:.1e})"
            )
        model = self._inspector.model
        if self._inspector.uses_half and (diagnosis := self._precision_diagnosis(suspect, opening)):
            return diagnosis
        proto = self._source.choices.impose(to_onnx(model))
        compute_in_floats(proto)
        open_bodies(proto.graph, [tensor])
        select_outputs(proto.graph, [tensor])
        (optimized,) = onnx_reference(proto, self._source.path, exact=self._source.exact).run(self._inputs)
        error = compare(tensor, optimized, self.expected[tensor], self._tolerance)
        if error.passed and first.isolated.passed:
            explanation = (
                f"{opening}. The model amplifies small errors, or decides by close scores, which shows first in "
                f"{first.name!r}. Give real data, on which it may be less sensitive to rounding."
            )
            return Diagnosis("rounding", suspect.name, explanation)
        if error.passed and error.distance < (suspect.isolated.distance or np.inf) / 2:
            return self._kernel_diagnosis(suspect, opening, "ONNX Runtime gets the optimized graph right")
        if not self._inspector.uses_half and not compare(tensor, self._ours[tensor], optimized, self._tolerance).passed:
            explanation = (
                f"{opening}. ONNX Runtime's results for the source and for the optimized graph differ from each "
                "other too, and both from netconv's. The values may be too sensitive to rounding: give real data."
            )
            return Diagnosis("reference", suspect.name, explanation)
        behind = self._source.layers_behind(suspect.isolated.name, self._errors.keys())
        rewrites = [
            decision
            for decision in model.decisions
            if decision.outcome == "applied" and behind.intersection(decision.layers)
        ]
        # Fusing and placing leave the graph as it is, so they cannot show in ONNX Runtime.
        if rewrites := [rewrite for rewrite in rewrites if changes_graph(rewrite)]:
            passes = ", ".join(dict.fromkeys(rewrite.pass_name for rewrite in rewrites))
            explanation = f"{opening}. A pass is at fault ({passes}): the optimized graph differs in ONNX Runtime too."
            return Diagnosis("pass", suspect.name, explanation, rewrites=[rewrite.as_json() for rewrite in rewrites])
        explanation = f"{opening}. No pass changed it, so it was edited, or its source was, or the import is at fault."
        return Diagnosis("import", suspect.name, explanation)

    def _precision_diagnosis(self, suspect: LayerError, opening: str) -> Diagnosis | None:
        tensor = suspect.isolated.name
        wide = self._inspector.in_float32().probe(self._inputs, Probe(self._errors.keys(), self.expected))
        if tensor not in wide or not compare(tensor, wide[tensor], self.expected[tensor], self._tolerance).passed:
            return None
        # The layer's inputs were rounded too when they were stored, so their writers must also stay in float32.
        layers = {suspect.name: None}
        read = [operand for layer in self._groups[tensor] for operand in layer.inputs]
        groups = self._inspector.model.all_layers()
        writers = {
            name: (layer, head_of(group)) for group in groups for layer in group for name in layer.outputs if name
        }
        while read:
            if (name := read.pop()) in writers:
                writer, head = writers[name]
                if writer.op in VIEWS:
                    read.append(writer.inputs[0])
                else:
                    layers[head.name] = None
        flags = shlex.join(f"--keep-fp32={name}" for name in layers)
        return Diagnosis("precision", suspect.name, f"{opening}. It is right in float32. Try {flags}.")

    def _kernel_diagnosis(self, suspect: LayerError, opening: str, evidence: str) -> Diagnosis:
        kernel = " + ".join(layer.kernel for layer in self._scheduled(suspect)) or "a view"
        explanation = f"{opening}. Its kernel is at fault ({kernel}): {evidence}."
        if flag := self._working_kernel(suspect):
            explanation += f" Try {flag}, with which the layer agrees."
        return Diagnosis("kernel", suspect.name, explanation, kernel)

    def _scheduled(self, suspect: LayerError) -> list[ScheduledLayer]:
        layers = self._inspector.replay(self._inputs).schedule.layers
        return [layer for layer in layers if layer.tasks and set(layer.work.names) & set(suspect.members)]

    def _working_kernel(self, suspect: LayerError) -> str | None:
        """Tries other kernels for a layer that is wrong alone, and returns the flag for one that fixes it."""
        if suspect.isolated.passed:
            return None
        inspector = self._inspector
        tensor = suspect.isolated.name
        for layer in self._scheduled(suspect)[:1]:
            used = {task.choice.candidate.variant.name for task in layer.tasks}
            offered = (each for task in layer.tasks for each in candidates(task.problem, inspector.selector.target))
            for name in dict.fromkeys(each.variant.name for each in offered if each.variant.name not in used):
                kernels = {**inspector.selector.kernels, **dict.fromkeys(layer.work.names, name)}
                other = inspector.with_selector(replace(inspector.selector, kernels=kernels))
                with contextlib.suppress(NetconvError, KeyError):
                    if self._compare_alone(tensor, self._isolated(other)[tensor]).passed:
                        return shlex.quote(f"--kernel={layer.work.name}={name}")
        return None


def clippings(model: Model, source: SourceGraph, inputs: Mapping[str, Array]) -> list[Clipping]:
    fed = {layer: source.inputs[layer][0] for layer in substituted_layers(model) if layer in source.inputs}
    values = source.values(inputs, dict.fromkeys(fed.values()))
    return [
        Clipping(layer, float(np.mean(values[name] > 6)), float(np.nan_to_num(values[name].astype(np.float32)).max()))
        for layer, name in fed.items()
        if name in values and values[name].size
    ]
