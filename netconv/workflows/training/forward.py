"""The layers that compute something else while they are trained, or whose gradient is not their derivative."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from netconv.ir.operation import Operation
from netconv.ir.ops.gradients import CHANNEL_MOMENTS, CHANNEL_SUMS
from netconv.workflows.training.rules import movement
from netconv.workflows.training.rules.layer import ForwardLayer, Rule
from netconv.workflows.training.tape import NoGradientError, Tape, TapeValue


def _in_place_of(tape: Tape, operation: Operation) -> None:
    """Gives the last layer on the tape the name and the output of the operation that it replaces."""
    last = tape.operations.pop()
    del tape.origins[last.name]
    tape.record(replace(last, name=operation.name, outputs=operation.outputs[:1]))


def batch_norm(tape: Tape, operation: Operation, updated: Mapping[str, TapeValue]) -> tuple[Rule, dict[str, TapeValue]]:
    """Adds a BatchNorm on the batch's own statistics. Returns its rule, and the next running statistics.

    Those start from the `updated` ones, if the step has called the layer before.
    """
    x, gamma, beta, *running = map(tape.tensor, operation.inputs)
    attrs = operation.attributes(tape.opset)
    mean, variance = tape.add_several(2, CHANNEL_MOMENTS, x)
    inverse = (variance + attrs["epsilon"]).then("Sqrt").then("Reciprocal")
    scale, center = (vector.per_channel(x.rank) for vector in (gamma * inverse, mean))
    offset = beta.per_channel(x.rank)
    _ = (x - center) * scale + offset
    _in_place_of(tape, operation)
    count = x.count() / mean.count()
    kept = float(attrs["momentum"])
    seen = mean * (1 - kept), variance * (count / (count - 1.0) * (1 - kept))  # unbiased, as in PyTorch
    updates = {old.name: updated.get(old.name, old) * kept + new for old, new in zip(running, seen, strict=True)}

    def rule(layer: ForwardLayer) -> Sequence[TapeValue]:
        sums, products = tape.add_several(2, CHANNEL_SUMS, layer.dy, x, mean)
        dgamma = products * inverse
        slope, shift = (vector.per_channel(x.rank) for vector in (dgamma * inverse / count, sums / count))
        # Not x - center, which the forward pass would then have to store.
        return [((center - x) * slope - shift + layer.dy) * scale, dgamma, sums]

    return rule, updates


def dropout(tape: Tape, operation: Operation) -> Rule:
    """Adds a Dropout in training mode, and returns its rule."""
    x = tape.tensor(operation.inputs[0])
    given = operation.inputs[1]
    ratio = float(tape.tensor(given).numbers[0]) if given else 0.5
    is_kept = x.then("RandomUniformLike").then("GreaterOrEqual", ratio)
    factors = is_kept.then("Where", 1 / (1 - ratio) if ratio < 1 else 0.0, 0.0)
    _ = x * factors
    _in_place_of(tape, operation)
    for mask in filter(None, operation.outputs[1:]):
        tape.record(Operation(name := tape.names.fresh(f"{operation.name}/mask"), "Identity", [is_kept.name], [mask]))
        tape.origins[name] = tape.origin
    return lambda layer: [layer.dy * factors]


def straight_through(tape: Tape, quantize: Operation, dequantize: Operation) -> Rule:
    """The rule of a quantize and dequantize pair, as in PyTorch: the gradient passes wherever nothing is clipped."""

    def steps(values: TapeValue, operation: Operation) -> TapeValue:
        scale = tape.tensor(operation.inputs[1])
        attrs = operation.attributes(tape.opset)
        if attrs.get("block_size"):
            raise NoGradientError("it is quantized in blocks")
        if scale.rank and (later := values.rank - attrs["axis"] % values.rank - 1):
            scale = scale.then("Unsqueeze", list(range(1, later + 1)))
        return (values / scale).then("Round")

    def rule(layer: ForwardLayer) -> Sequence[TapeValue]:
        if (dtype := tape.tensor(quantize.outputs[0]).type.dtype) is None or "int" not in dtype.name:
            raise NoGradientError("it is not quantized to integers")
        return [steps(layer.x, quantize).then("Equal", steps(layer.y, dequantize)).then("Where", layer.dy, 0.0)]

    return rule


def padded_embedding(row: int) -> Rule:
    """The rule of a Gather whose table has a row for padding, which it does not train."""

    def rule(layer: ForwardLayer) -> Sequence[TapeValue | None]:
        (gradient,) = movement.RULES["Gather"](layer)
        count = layer.x.extent(0).then("Squeeze")
        rows = layer.tape.add("Range", 0, count, 1).then("Unsqueeze", [1])
        return [rows.then("Equal", row).then("Where", 0.0, gradient)]

    return rule
