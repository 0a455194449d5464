"""Runs a large batch through the early layers a few items at a time, so that their tensors stay in cache.

Later layers, whose tensors are small and whose weights are large, take more items at once. This only
reorders work: a run of problems is sliced if each is seen to keep item i of every tensor to item i.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from netconv.ir.sizes.size import found_equal, varies, without_guards
from netconv.kernels.core.formula import Lookup, walk
from netconv.kernels.core.fused_convs import FusedConvs
from netconv.kernels.core.problems import Conv, Elementwise, Pool, Problem, Reduce
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import Storage, View
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.lowering.segment import Work

_CACHED_BYTES_PER_CORE = 4 << 20

Entry = tuple[LayerWork, Problem]
ProblemT = TypeVar("ProblemT", bound=Problem)


def in_batch_slices(work: Work, target: Target) -> list[Entry]:
    entries = [(layer, problem) for layer in work.layers for problem in layer.problems]
    batch = next((view.shape[0] for view in work.inputs.values() if view.rank), 1)
    if target.family != "cpu" or varies(batch) or batch <= 1:
        return entries
    external = (*work.inputs.values(), *(result.view for _, result in work.outputs))
    uses = _count_uses(entries) + Counter(view.storage for view in external)
    ordered: list[Entry] = []

    def runs_with_sizes() -> list[tuple[list[Entry], list[int]]]:
        runs = itertools.groupby(entries, lambda entry: _keeps_items_apart(entry[1], batch))
        listed = [(is_apart, list(run)) for is_apart, run in runs]
        return [(run, _slice_sizes(run, batch, target) if is_apart else []) for is_apart, run in listed]

    for run, sizes in without_guards(runs_with_sizes):
        # Only what is sliced has to keep its items apart at every size.
        cut = [problem for (_, problem), size in zip(run, sizes, strict=False) if size < batch]
        is_sliced = len(cut) > 1 and all(_keeps_items_apart(problem, batch) for problem in cut)
        ordered += _sliced(run, sizes, batch, uses) if is_sliced else run
    return ordered


def _count_uses(entries: Sequence[Entry]) -> Counter[Storage]:
    return Counter(view.storage for _, problem in entries for view in problem.views())


def _keeps_items_apart(problem: Problem, batch: int) -> bool:
    if problem.loop:
        return False
    if isinstance(problem, FusedConvs):
        return _keeps_items_apart(problem.first, batch) and _keeps_items_apart(problem.second, batch)
    if not isinstance(problem, Conv | Pool | Elementwise | Reduce) or not _starts_with(problem.output.view, batch):
        return False
    if isinstance(problem, Conv) and not problem.w.is_constant:
        return False
    has_lookup = any(isinstance(part, Lookup) for part in walk(problem.output.expression))
    data = (view for view in problem.views() if not view.is_constant and not view.storage.is_counter)
    return not has_lookup and all(_lies_item_by_item(view, batch) for view in data)


def _starts_with(view: View, batch: int) -> bool:
    return view.rank > 0 and found_equal(view.shape[0], batch)


def _lies_item_by_item(view: View, batch: int) -> bool:
    """Whether item i of the view lies within the i-th equal part of its storage."""
    if view.storage.contents is not None or not _starts_with(view, batch):
        return False
    reaches = [(extent - 1) * stride for extent, stride in zip(view.shape[1:], view.strides[1:], strict=True)]
    last = view.offset + sum(reach for reach in reaches if reach > 0)
    return found_equal(view.strides[0] * batch, view.storage.size) and last < view.strides[0]


def _slice_sizes(run: Sequence[Entry], batch: int, target: Target) -> list[int]:
    """Returns each problem's slice size. They are powers of two that never shrink, so that few are different."""
    sizes, size = [], batch
    for _, problem in reversed(run):
        data = (view for view in problem.stored_views() if not view.is_constant)
        item_bytes = sum(view.size * view.dtype.itemsize for view in data) // batch
        fitting = max(1, _CACHED_BYTES_PER_CORE * target.cores // max(item_bytes, 1))
        size = size if fitting >= size else 1 << (fitting.bit_length() - 1)
        sizes.append(size)
    return sizes[::-1]


def _sliced(run: Sequence[Entry], sizes: Sequence[int], batch: int, uses: Counter[Storage]) -> list[Entry]:
    """Returns the problems in slices. These nest: each of the largest takes all problems that want a slice."""
    end = sum(size < batch for size in sizes)
    if end < 2:
        return list(run)
    size, early = sizes[end - 1], run[:end]
    # What only these early problems use needs memory for one slice, and no more.
    inside = _count_uses(early)
    own = [storage for storage, count in inside.items() if count == uses[storage] and storage.contents is None]
    own = [storage for storage in own if not storage.is_counter]
    ordered = []
    for start in range(0, batch, size):
        count = min(size, batch - start)
        # New for each slice, or all would be alive from the first slice to the last, and none could share memory.
        smaller = {storage: replace(storage, size=storage.size * count // batch) for storage in own}
        part = [(layer, _with_items(problem, partial(_items, smaller, start, count))) for layer, problem in early]
        inner_uses = Counter({small: inside[storage] for storage, small in smaller.items()})
        ordered += _sliced(part, sizes[:end], count, inner_uses)
    return ordered + list(run[end:])


def _items(smaller: Mapping[Storage, Storage], start: int, count: int, view: View) -> View:
    if view.storage in smaller:
        return replace(view.slice(0, 0, count), storage=smaller[view.storage])
    return view.slice(0, start, count)


def _with_items(problem: ProblemT, items: Callable[[View], View]) -> ProblemT:
    changes: dict[str, Any] = {"output": problem.output.map(items)}
    if isinstance(problem, FusedConvs):
        changes |= {"first": _with_items(problem.first, items), "second": _with_items(problem.second, items)}
    elif isinstance(problem, Conv | Pool | Reduce):
        changes["x"] = items(problem.x)
    return replace(problem, **changes)
