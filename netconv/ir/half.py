"""What a float32 graph records about half precision: weights that are stored so, and layers that the source had so."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from netconv.ir.graph import Model
from netconv.ir.node import Constant, Node, Packed, Tensor, set_stored_values, stored_values
from netconv.ir.operation import Operation
from netconv.ir.records import SourceLayer
from netconv.ir.schemas import schema_of
from netconv.ir.types import FLOAT16, FLOAT32, Array

CASTS = ("Cast", "CastLike")
_LARGEST = float(np.finfo(FLOAT16).max)
_VANISHING = 2.0**-18  # half keeps fewer than 7 bits of a smaller number


@dataclass(frozen=True)
class _Half(Packed):
    values: Array


def store_as_half(constant: Tensor, values: Array) -> None:
    """Makes the constant float32 with these float16 values. It widens them at each use, so they stay half in memory."""
    set_stored_values(constant, _Half(values.shape, FLOAT32, partial(_widened, values), values))


def _widened(values: Array) -> Array:
    wide = values.astype(FLOAT32)
    wide.flags.writeable = False  # a change would be lost
    return wide


def half_values(tensor: Tensor) -> Array | None:
    """Returns the float16 values behind a float32 constant, if it is stored as half."""
    stored = stored_values(tensor) if isinstance(tensor, Constant) else None
    return stored.values if isinstance(stored, _Half) else None


def is_exact_in_half(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(FLOAT16), values)


def range_refusal(values: Array) -> str | None:
    """Returns why float32 weights do not fit half precision, or None if they do."""
    sizes = np.abs(values)
    if (peak := sizes.max(initial=0, where=np.isfinite(sizes))) > _LARGEST:
        return f"reach {peak:.3g}, and half ends at {_LARGEST:,.0f}"
    small = values[sizes < _VANISHING]
    lost = np.count_nonzero(small.astype(FLOAT16) != small)
    if 2 * lost > (count := np.count_nonzero(values)):
        return f"would mostly vanish, as {lost / count:.0%} of them are below {_VANISHING:.1g}"
    return None


def origins_of(model: Model, layer: Node | Operation) -> list[SourceLayer]:
    """Lists the source layers whose work the layer does."""
    names = (layer.name, *model.folded.get(layer.name, ()))
    return [model.source_layers[name] for name in names if name in model.source_layers]


def is_decomposed(model: Model, layer: Node) -> bool:
    """Tells whether the layer is part of an operator of another domain, which computes in float32 inside."""
    return any(schema_of(origin.type, model.opset) is None for origin in origins_of(model, layer))


def was_float16(model: Model, layer: Node | Operation) -> bool:
    """Tells whether the source computed all of this float32 layer's work in float16."""
    origins = [origin for origin in origins_of(model, layer) if origin.type not in CASTS]
    return bool(origins) and all(origin.is_float16 for origin in origins)
