"""Goes through a program: runs its segments, takes its branches and turns its loops."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from netconv.analysis.partition.program import Control, Program, Segment
from netconv.ir.types import BOOL, FLOAT32, INT64, Shape, TensorType
from netconv.runtime.execution.sequences import STEPS, Operands, number_in
from netconv.runtime.execution.values import Item, Mover, Value, ValueSequence

Scope = Mapping[str, Item]


@dataclass(frozen=True)
class Interpreter:
    mover: Mover
    opset: int
    run_stage: Callable[[Segment, Scope, Shape], Scope]  # it is told the turns too
    note: Callable[[Control, Scope, Shape], Scope]  # it sees what a control layer gives, and may change that
    turns: Shape = ()  # of the loops that are open

    def run(self, program: Program, given: Scope, weights: Scope) -> list[Item]:
        scope = ChainMap(dict(given), weights)  # type: ignore[arg-type]
        for part in program.parts:
            if isinstance(part, Segment):
                scope.maps[0].update(self.run_stage(part, scope, self.turns))
            else:
                results = dict(zip(part.operation.outputs, self._control(part, scope), strict=False))
                scope.maps[0].update(self.note(part, results, self.turns))
        return [scope[name] for name in program.outputs]

    def _control(self, control: Control, scope: ChainMap[str, Item]) -> Sequence[Item]:
        operation = control.operation
        items = [scope[name] if name else None for name in operation.inputs]
        given = Operands(items, operation.attributes(self.opset), self.mover)
        try:
            if operation.op in STEPS:
                return [STEPS[operation.op](given)]
            if operation.op == "If":
                return _Body(self, control, "then_branch" if given.number(0) else "else_branch", scope).run([])
            return _LOOPS[operation.op](given, _Body(self, control, "body", scope))
        except ValueError as error:
            raise operation.error(f"{error}.") from error


class _Body:
    def __init__(self, interpreter: Interpreter, control: Control, key: str, outer: ChainMap[str, Item]) -> None:
        self._interpreter, self._program, self._weights = interpreter, control.bodies[key], outer.maps[-1]
        self._captured = {name: outer[name] for name in self._program.inputs}
        self.graph = control.operation.subgraphs[key]

    def run(self, arguments: Sequence[Item], turn: int | None = None) -> list[Item]:
        if len(arguments) != len(self.graph.parameters):
            raise ValueError(f"its body takes {len(self.graph.parameters)} inputs, and is given {len(arguments)}")
        outer = self._interpreter
        inner = outer if turn is None else replace(outer, turns=(*outer.turns, turn))
        return inner.run(
            self._program, self._captured | dict(zip(self.graph.parameters, arguments, strict=True)), self._weights
        )

    def scalar(self, position: int, number: int, kind: np.dtype[np.generic]) -> Value:
        """Some exporters declare a loop's counter and condition as vectors."""
        declared = self.graph.declared.get("".join(self.graph.parameters[position : position + 1]))
        return Value.of(np.full((1,) * len((declared and declared.shape) or ()), number, kind))

    def stacked(self, position: int, turns: Sequence[Sequence[Item]], axis: int = 0) -> Value:
        """What the turns gave as one of the body's outputs."""
        if not turns:
            return _without_turns(self._program.output_types[position], axis)
        parts = Operands([results[position] for results in turns], {}, self._interpreter.mover)
        return parts.mover.join(list(map(parts.tensor, range(len(turns)))), axis, as_new_axis=True)


def _without_turns(kind: TensorType, axis: int) -> Value:
    shape = [dim if isinstance(dim, int) else 0 for dim in kind.shape or ()]
    shape.insert(axis % (len(shape) + 1), 0)
    return Value.of(np.empty(shape, kind.dtype or FLOAT32))


def _loop(given: Operands, body: _Body) -> list[Item]:
    """As in the engines, the body's condition counts even if the Loop itself has none."""
    carried, goes_on, turns = list(given.items[2:]), given.number(1, 1), []
    gathered = range(1 + len(carried), len(body.graph.outputs))
    if len(body.graph.outputs) <= len(carried):
        raise ValueError("its body must give a condition, and each value that it carries")
    still = body.scalar(1, 1, BOOL)
    for turn in itertools.count() if given.item(0) is None else range(given.number(0)):
        if not goes_on:
            break
        results = body.run([body.scalar(0, turn, INT64), still, *carried], turn)
        goes_on, carried = number_in(given.mover, results[0]), results[1 : gathered.start]
        if gathered:
            turns.append([None] * gathered.start + results[gathered.start :])
    return [*carried, *(body.stacked(position, turns) for position in gathered)]


def _scan(given: Operands, body: _Body) -> list[Item]:
    def option(name: str, position: int) -> int:
        return int([*given.attrs.get(name, ()), *[0] * (position + 1)][position])

    count = len(given.items) - given.attrs["num_scan_inputs"]
    carried, rows, turns = list(given.items[:count]), [], []
    for position in range(given.attrs["num_scan_inputs"]):
        slices = given.mover.split(given.tensor(count + position), option("scan_input_axes", position), None)
        rows.append(slices[::-1] if option("scan_input_directions", position) else slices)
    for turn, arguments in enumerate(_in_step(rows)):
        results = body.run([*carried, *arguments], turn)
        carried = results[:count]
        turns.append([None] * count + results[count:])
    for position in range(len(body.graph.outputs) - count):
        ordered = turns[::-1] if option("scan_output_directions", position) else turns
        carried.append(body.stacked(count + position, ordered, option("scan_output_axes", position)))
    return carried


def _map(given: Operands, body: _Body) -> list[Item]:
    rows: list[Sequence[Item]] = [
        [*item] if isinstance(item, ValueSequence) else [item] * len(given.sequence()) for item in given.items
    ]
    turns = [Operands(body.run(arguments, turn), {}, given.mover) for turn, arguments in enumerate(_in_step(rows))]
    return [ValueSequence(results.tensor(position) for results in turns) for position in range(len(body.graph.outputs))]


def _in_step(rows: Sequence[Sequence[Item]]) -> list[tuple[Item, ...]]:
    if len({len(row) for row in rows}) > 1:
        raise ValueError(f"its inputs have the lengths {[len(row) for row in rows]}, which must be equal")
    return list(zip(*rows, strict=True))


_LOOPS = {"Loop": _loop, "Scan": _scan, "SequenceMap": _map}
