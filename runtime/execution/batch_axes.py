"""Checks a request to reorder the state, and finds the axis of each state that holds the batch."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netconv.base.arrays import Array, Shape
from netconv.base.errors import NetconvError, suggestion
from netconv.runtime.execution.values import Value
from netconv.runtime.plan.plan import StateLink

# The whole name must match, since an axis such as "batch_size x num_heads" is no batch.
_BATCH_NAME = re.compile(r"batch([_ ]?(size|dim))?|bs|b|n", re.IGNORECASE)

Axes = int | Mapping[str, int | None] | None


def checked_indices(indices: Any) -> Array:
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise NetconvError("The indices must be a flat list of one or more whole numbers, such as [0, 0, 2, 1].")
    return array


def batch_axes(links: Sequence[StateLink], state: Mapping[str, Value], indices: Array, given: Axes) -> dict[str, int]:
    """Returns the batch axis of each state that has one. Raises an error unless all of those can take the indices."""
    if not links:
        raise NetconvError('The session keeps no state. Open it with state="auto", or compile its plan with --state.')
    if any(link.input not in state for link in links):
        raise NetconvError("There is no state to reorder until a run has succeeded.")
    by_name = given if isinstance(given, Mapping) else {}
    for name in by_name:
        if name not in state:
            raise NetconvError(f"axis: there is no state {name!r}.{suggestion(name, state)}")
    axes = {}
    for link in links:
        value = state[link.input]
        if link.input in by_name:
            axis = by_name[link.input]
        elif _is_single_number(link, value):
            axis = None
        else:
            axis = _named_axis(link, value) if given is None or isinstance(given, Mapping) else given
        if axis is not None:
            axes[link.input] = _checked_axis(link, value, axis, len(indices))
    _check_range(indices, {name: state[name].shape[axis] for name, axis in axes.items()})
    return axes


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _is_single_number(link: StateLink, value: Value) -> bool:
    """Whether the state can hold only one element, as a counter does, and so has no rows."""
    return not value.shape if link.dims is None else all(dim == 1 for dim in link.dims)


def _named_axis(link: StateLink, value: Value) -> int:
    dims = link.dims or ()
    named = [axis for axis, dim in enumerate(dims) if isinstance(dim, str) and _BATCH_NAME.fullmatch(dim)]
    if len(named) != 1 or named[0] == value.padded_axis:  # the axis that a cache grows on is no batch
        raise NetconvError(
            f"The model does not say which axis of the state {_described(link, value)} is the batch. Give it for all "
            f"states, as in axis=0, or for this one, as in axis={{{link.input!r}: 0}}, with None if it has no batch."
        )
    return named[0]


def _checked_axis(link: StateLink, value: Value, axis: int, count: int) -> int:
    rank = len(value.shape)
    if not -rank <= axis < rank:
        raise NetconvError(f"The state {_described(link, value)} has no axis {axis}.")
    if link.dims and isinstance(fixed := link.dims[axis], int) and fixed != count:
        raise NetconvError(
            f"Axis {axis} of the state {_described(link, value)} is fixed at {fixed}, so it cannot take {count} rows. "
            "Export the model with a dynamic batch."
        )
    return int(axis) % rank


def _check_range(indices: Array, rows: Mapping[str, int]) -> None:
    if not rows:
        raise NetconvError("No state has a batch, so there is nothing to reorder.")
    first, count = next(iter(rows.items()))
    for name, own in rows.items():
        if own != count:
            raise NetconvError(f"The state {first!r} has {count} rows, but {name!r} has {own}. Check `axis`.")
    if (outside := indices[(indices < 0) | (indices >= count)]).size:
        raise NetconvError(f"There is no row {outside[0]}. The state has {count}, which are counted from 0.")


def _described(link: StateLink, value: Value) -> str:
    return f"{link.input!r} [{', '.join(map(str, link.dims or value.shape))}]"
