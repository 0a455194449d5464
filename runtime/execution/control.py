"""Loop, Scan and SequenceMap. A ValueError says that the model or its inputs are at fault."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.sequences import ControlInputs, number_in
from netconv.runtime.execution.values import Item, Value, ValueSequence
from netconv.runtime.plan.plan import Block


class Body(NamedTuple):
    block: Block
    run: Callable[[Sequence[Item], int], list[Item]]  # takes the arguments, and the number of the iteration

    def scalar(self, position: int, number: int, dtype: type[np.generic]) -> Value:
        """Makes the counter or the condition, which some exporters declare as vectors."""
        ranks = self.block.parameter_ranks
        return Value.of(np.full((1,) * (ranks[position] if position < len(ranks) else 0), number, dtype))

    def stacked(self, copier: Copier, position: int, parts: Sequence[Item], axis: int = 0) -> Value:
        """Stacks what the iterations gave as the body's output at this position."""
        if parts:
            tensors = map(ControlInputs(parts, {}, copier).tensor, range(len(parts)))
            return copier.join(list(tensors), axis, as_new_axis=True)
        dtype, shape = self.block.output_types[position]
        axis %= len(shape) + 1
        return Value.of(np.empty((*shape[:axis], 0, *shape[axis:]), dtype))


def _loop(given: ControlInputs, body: Body) -> list[Item]:
    """As in other engines, the body's condition counts even if the Loop itself has none."""
    carried = list(given.items[2:])
    if len(body.block.outputs) <= len(carried):
        raise ValueError("its body must give a condition, and each value that it carries")
    first_gathered = 1 + len(carried)
    gathered: dict[int, list[Item]] = {position: [] for position in range(first_gathered, len(body.block.outputs))}
    goes_on = given.number(1, default=1)
    true = body.scalar(1, 1, np.bool_)
    for iteration in itertools.count() if given.item(0) is None else range(given.number(0)):
        if not goes_on:
            break
        results = body.run([body.scalar(0, iteration, np.int64), true, *carried], iteration)
        goes_on = number_in(given.copier, results[0])
        carried = results[1:first_gathered]
        for position, parts in gathered.items():
            parts.append(results[position])
    return [*carried, *(body.stacked(given.copier, position, parts) for position, parts in gathered.items())]


def _scan(given: ControlInputs, body: Body) -> list[Item]:
    count = len(given.items) - given.attribute("num_scan_inputs")
    carried = list(given.items[:count])
    rows = []
    for position in range(given.attribute("num_scan_inputs")):
        slices = given.copier.split(given.tensor(count + position), given.attribute("scan_input_axes", position), None)
        rows.append(slices[::-1] if given.attribute("scan_input_directions", position) else slices)
    gathered: list[list[Item]] = [[] for _ in body.block.outputs[count:]]
    for iteration, arguments in enumerate(_zip_rows(rows)):
        results = body.run([*carried, *arguments], iteration)
        carried = results[:count]
        for parts, result in zip(gathered, results[count:], strict=True):
            parts.append(result)
    for position, parts in enumerate(gathered):
        ordered = parts[::-1] if given.attribute("scan_output_directions", position) else parts
        carried.append(
            body.stacked(given.copier, count + position, ordered, given.attribute("scan_output_axes", position))
        )
    return carried


def _map(given: ControlInputs, body: Body) -> list[Item]:
    rows: list[Sequence[Item]] = [
        [*item] if isinstance(item, ValueSequence) else [item] * len(given.sequence()) for item in given.items
    ]
    results = [
        ControlInputs(body.run(arguments, index), {}, given.copier) for index, arguments in enumerate(_zip_rows(rows))
    ]
    return [ValueSequence(each.tensor(position) for each in results) for position in range(len(body.block.outputs))]


def _zip_rows(rows: Sequence[Sequence[Item]]) -> list[tuple[Item, ...]]:
    if len({len(row) for row in rows}) > 1:
        raise ValueError(f"its inputs have the lengths {[len(row) for row in rows]}, which must be equal")
    return list(zip(*rows, strict=True))


LOOPS = {"Loop": _loop, "Scan": _scan, "SequenceMap": _map}
