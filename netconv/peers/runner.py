"""The one interface that every other engine is run through."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from netconv.base.errors import NetconvError
from netconv.ir.types import Array, Shape

log = logging.getLogger(__name__)

# Inputs by name, in the model's order, to outputs in the model's order.
Runner = Callable[[Mapping[str, Array]], list[Array]]


class RefusedError(NetconvError):
    """The engine does not load the model."""


@dataclass
class Provenance:
    """Which engine runs a reference, and how what it runs differs from the user's file. The first run settles both."""

    engine: str
    changes: list[str] = field(default_factory=list)

    def note(self, change: str) -> None:
        log.warning(change)
        self.changes.append(change)


@dataclass(frozen=True)
class Reference:
    run: Runner
    # The size of an input's first axis, where it takes no other. By the input's name, or else its position.
    fixed_sizes: Mapping[str | int, int]
    provenance: Provenance = field(default_factory=lambda: Provenance("pytorch"), kw_only=True)

    def run_in_pieces(self, inputs: Mapping[str, Array], shapes: Sequence[Shape]) -> list[Array]:
        """Runs any batch, in pieces if the model has a fixed one. `shapes` show where each output has its batch."""
        fixed = {n: s for p, n in enumerate(inputs) if (s := self.fixed_sizes.get(n, self.fixed_sizes.get(p)))}
        differing = {
            name: (size, len(inputs[name]))
            for name, size in fixed.items()
            if inputs[name].shape[:1] not in ((), (size,))
        }
        if len(set(differing.values())) != 1:
            return self.run(inputs)
        piece, batch = next(iter(differing.values()))
        pieces = [
            self.run({**inputs, **{name: inputs[name][np.arange(start, start + piece) % batch] for name in differing}})
            for start in range(0, batch, piece)
        ]
        if not pieces or len(pieces[0]) != len(shapes):
            return pieces[0] if pieces else self.run(inputs)
        return [_joined(parts, shape, piece, batch) for *parts, shape in zip(*pieces, shapes, strict=True)]


def _joined(parts: Sequence[Array], shape: Shape, piece: int, batch: int) -> Array:
    axis = next((axis for axis, (a, b) in enumerate(zip(parts[0].shape, shape, strict=False)) if a != b), None)
    if axis is None:
        # This output has no batch axis. If the pieces still differ, they are stacked so that the comparison fails.
        return parts[0] if all(np.array_equal(part, parts[0], equal_nan=True) for part in parts) else np.stack(parts)
    return np.concatenate(parts, axis).take(range(parts[0].shape[axis] * batch // piece), axis)
