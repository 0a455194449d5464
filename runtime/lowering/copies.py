"""Operators that arrange copies of their inputs."""

from netconv.kernels.formula import literal
from netconv.kernels.view import View
from netconv.model.binding import Step
from netconv.model.errors import UnsupportedError
from netconv.runtime.lowering.builder import Builder, Lowering


def _concat(builder: Builder, step: Step) -> None:
    """Copies whatever is not already in its place, so no in-place mark can make the result wrong."""
    parts = [builder.view(tensor) for tensor in step.inputs]
    whole = builder.output(step.result, max(parts, key=lambda part: part.size).order).view
    axis, start = step.attrs["axis"], 0
    for part in parts:
        place = whole.slice(axis, start, part.shape[axis])
        if part.size and not part.same_elements(place):
            builder.copy(part, place)
        start += part.shape[axis]


def _pad(builder: Builder, step: Step) -> None:
    if step.attrs["mode"] != "constant":
        raise step.operation.error(f"the mode {step.attrs['mode']} is not supported.", UnsupportedError)
    x = builder.view(step.inputs[0])
    padded = builder.output(step.result, x.order).view
    amounts = step.integers(1)
    fill = builder.operand(step.input(2)) if step.input(2) else literal(0, x.dtype)
    if isinstance(fill, View):
        fill = fill.reshape(())
    for position, axis in enumerate(step.integers(3) or range(x.rank)):
        before, extent = amounts[position], padded.shape[axis]
        start = min(max(before, 0), extent)
        end = max(start, min(before + x.shape[axis], extent))
        builder.copy(fill, padded.slice(axis, 0, start))
        builder.copy(fill, padded.slice(axis, end, extent - end))
        padded, x = padded.slice(axis, start, end - start), x.slice(axis, start - before, end - start)
    builder.copy(x, padded)


LOWERINGS: dict[str, Lowering] = {"Concat": _concat, "Pad": _pad}
