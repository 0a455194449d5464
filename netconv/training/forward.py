"""The layers that compute something else while they are trained."""

from collections.abc import Sequence
from dataclasses import replace

from netconv.model.operation import Operation
from netconv.model.ops.gradients import CHANNEL_MOMENTS, CHANNEL_SUMS
from netconv.training.rules.layer import Layer, Rule
from netconv.training.tape import Tape, Value


def _in_place_of(tape: Tape, operation: Operation) -> None:
    """The last new layer takes the name and the output of the one that it stands for."""
    last = tape.operations.pop()
    del tape.origins[last.name]
    tape.record(replace(last, name=operation.name, outputs=operation.outputs[:1]))


def batch_norm(tape: Tape, operation: Operation) -> tuple[Rule, dict[str, Value]]:
    """On the batch's own statistics. Returns its rule, and the next running statistics."""
    (x, gamma, beta, *running), attrs = map(tape.value, operation.inputs), operation.attributes(tape.opset)
    mean, variance = tape.add_several(2, CHANNEL_MOMENTS, x)
    inverse = (variance + attrs["epsilon"]).then("Sqrt").then("Reciprocal")
    scale, center = (vector.per_channel(x.rank) for vector in (gamma * inverse, mean))
    offset = beta.per_channel(x.rank)
    _ = (x - center) * scale + offset
    _in_place_of(tape, operation)
    count, kept = x.count() / mean.count(), float(attrs["momentum"])
    seen = mean * (1 - kept), variance * (count / (count - 1.0) * (1 - kept))  # unbiased, as in PyTorch
    updates = {old.name: old * kept + new for old, new in zip(running, seen, strict=True)}

    def rule(layer: Layer) -> Sequence[Value]:
        sums, products = tape.add_several(2, CHANNEL_SUMS, layer.dy, x, mean)
        dgamma = products * inverse
        slope, shift = (vector.per_channel(x.rank) for vector in (dgamma * inverse / count, sums / count))
        # Not x - center, which the forward pass would then have to store.
        return [((center - x) * slope - shift + layer.dy) * scale, dgamma, sums]

    return rule, updates


def dropout(tape: Tape, operation: Operation) -> Rule:
    (x, *_), given = map(tape.value, operation.inputs), operation.inputs[1]
    ratio = float(tape.value(given).numbers[0]) if given else 0.5
    is_kept = x.then("RandomUniformLike").then("GreaterOrEqual", ratio)
    factors = is_kept.then("Where", 1 / (1 - ratio) if ratio < 1 else 0.0, 0.0)
    _ = x * factors
    _in_place_of(tape, operation)
    for mask in filter(None, operation.outputs[1:]):
        tape.record(Operation(name := tape.names.fresh(f"{operation.name}/mask"), "Identity", [is_kept.name], [mask]))
        tape.origins[name] = tape.origin
    return lambda layer: [layer.dy * factors]
