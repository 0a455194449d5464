"""Reads the random values that the runtime drew, and the scores that it ranked or compared."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from netconv.analysis.dependence import independent_tensors
from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of
from netconv.ir.types import Array, Shape
from netconv.peers.choices import RANKINGS, SAMPLERS, THRESHOLDS, ByIteration, Choices, Draws, Scores
from netconv.runtime.compiler.lowering.segment import Probe
from netconv.runtime.inspection.inspector import Inspector
from netconv.workflows.validation.results import Cause
from netconv.workflows.validation.scales import ordinary_scale


def random_layers(model: Model) -> list[Operation]:
    return [layer for group in model.all_layers() for layer in group if record_of(layer.op).kind == Kind.RANDOM]


def same_draws(inspector: Inspector, inputs: Mapping[str, Array], tolerance: float) -> Choices:
    """The random draws of the engine's last run, for a reference to repeat."""
    layers = random_layers(inspector.model)
    probabilities = {layer.name: layer.inputs[0] for layer in layers if layer.op in SAMPLERS}
    seen = _by_iteration(inspector, inputs, [*probabilities.values(), *(layer.outputs[0] for layer in layers)])
    draws = {
        name: Draws(layer.op, layer.attrs, seen[layer.outputs[0]], seen.get(probabilities.get(layer.name, "")))
        for layer in layers
        if layer.outputs[0] in seen
        for name in _names(inspector.model, layer)
    }
    return Choices(tolerance, draws)


def with_same_scores(choices: Choices, inspector: Inspector, inputs: Mapping[str, Array], cause: Cause) -> Choices:
    """Adds the scores that the engine decided by, so that a reference can decide close cases alike.

    Those are the scores of rankings and, for the cause "near-threshold", of comparisons too. None are added if the
    model has no layer of that cause. A threshold that does not depend on the data always stays the reference's.
    """
    model = inspector.model
    needed = THRESHOLDS if cause == "near-threshold" else RANKINGS
    positions, independent = RANKINGS | needed, independent_tensors(model)
    operands = [
        (layer, position, layer.inputs[position])
        for group in model.all_layers()
        for layer in group
        for position in positions.get(layer.op, ())
        if layer.op in RANKINGS or layer.inputs[position] not in independent
    ]
    if not any(layer.op in needed for layer, _, _ in operands):
        return choices
    seen = _by_iteration(inspector, inputs, [tensor for _, _, tensor in operands])
    scores: dict[str, dict[int, Scores]] = {}
    for layer, position, tensor in operands:
        if (values := seen.get(tensor)) and next(iter(values.values())).dtype.kind == "f":
            for name in _names(model, layer):
                scores.setdefault(name, {})[position] = Scores(values, max(map(ordinary_scale, values.values())))
    return replace(choices, scores=scores)


def _names(model: Model, layer: Operation) -> set[str]:
    """The names of a layer's first output, in the model and in the source."""
    source = model.source_layers.get(layer.name)
    return {next(filter(None, layer.outputs)), *(source.tensors[:1] if source else ())}


def _by_iteration(inspector: Inspector, inputs: Mapping[str, Array], names: Collection[str]) -> dict[str, ByIteration]:
    found: dict[str, dict[Shape, Array]] = defaultdict(dict)
    for iteration, copied in inspector.probe_iterations(inputs, Probe(set(names), in_every_iteration=True)):
        for name, array in copied.items():
            found[name][iteration] = array
    # A loop's body may recompute a tensor from outside it. The outer value then holds for every iteration.
    depths = {name: min(map(len, values)) for name, values in found.items()}
    return {name: {at: x for at, x in values.items() if len(at) == depths[name]} for name, values in found.items()}
