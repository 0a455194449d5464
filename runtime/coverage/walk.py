"""Goes through a plan's steps on shapes alone, in many cases at once, and compiles whatever some case lacks.

A value that only the data decides, such as a count or a condition, is drawn at random for each case.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np

from netconv.base.arrays import Array
from netconv.base.errors import NetconvError
from netconv.ir.types import SMALL_TENSOR
from netconv.runtime.coverage.cases import Cases
from netconv.runtime.coverage.columns import Column, ColumnProgram
from netconv.runtime.coverage.control import CONTROLS
from netconv.runtime.coverage.data_values import DataValues, Findings
from netconv.runtime.coverage.specializer import Refusal, Specializer
from netconv.runtime.coverage.tensors import InputColumns, Outline, Outlines, Scope, merged, together
from netconv.runtime.plan.plan import Block, ControlStep
from netconv.runtime.plan.signature import Signature
from netconv.runtime.plan.specialization import BufferKind, Destination, SegmentOutput, Specialization

_DRAWS = 8  # of the values that decide a segment's sizes, while the model refuses them
_MOST_REFUSALS = 256  # of one segment
_MOST_WITH_OPTIONAL = 40  # specializations of one segment
_ROOM = 4
_TYPICAL = 0.75  # the quantile of the sizes that kernels are chosen for. They serve far smaller ones too.


class Walk:
    def __init__(self, specializer: Specializer, findings: Findings, cases: Cases, *, is_safe: bool) -> None:
        self._specializer, self._findings, self._is_safe = specializer, findings, is_safe
        self.cases = cases

    def run(self, signature: Signature) -> Array:
        """Returns the cases that the model accepts."""
        plan, allowed = self._specializer.skeleton.plan, self.cases.allowed()
        scope: dict[str, Outlines] = {}
        for name, constant in plan.constants.items():
            array = constant.array
            known = dict(enumerate(array.ravel().tolist())) if array.size <= SMALL_TENSOR else {}
            scope[name] = [Outline(allowed, array.dtype, array.shape, elements=known)]
        for name, dtype, axes, _ in signature.inputs:
            shape = tuple(axis if axis >= 0 else self.cases.sizes[~axis] for axis in axes)
            scope[name] = [Outline(allowed, dtype, shape, capacity=self._state_capacity(name, shape))]
        return self.block(plan.main, scope, allowed)[0]

    def _state_capacity(self, name: str, shape: Sequence[Column]) -> tuple[Column, ...]:
        """A cache lies without gaps when the caller has just given it, and otherwise has room to grow."""
        if (axis := self._specializer.growing_axes.get(name)) is None:
            return ()
        roomy = np.maximum(1 << np.frexp(shape[axis])[1].astype(np.int64), 64)
        capacity = np.where(self.cases.draw(0, 3), roomy, shape[axis])
        return (*shape[:axis], capacity if capacity.ndim else int(capacity), *shape[axis + 1 :])

    def block(self, block: Block, scope: MutableMapping[str, Outlines], cases: Array) -> tuple[Array, list[Outlines]]:
        """Returns the cases that get through the block, and its outputs in those."""
        for step in block.steps:
            if not cases.any():
                return cases, [[] for _ in block.outputs]
            if isinstance(step, ControlStep):
                cases, results = CONTROLS[step.op](self, step, scope, cases)
                scope.update(zip(step.outputs, results, strict=False))
            else:
                cases = self._segment(step, scope, cases)
        return cases, [scope.get(name, []) for name in block.outputs]

    def body(
        self, block: Block, scope: Scope, arguments: Sequence[Outlines], cases: Array
    ) -> tuple[Array, list[Outlines]]:
        inner = dict(zip(block.parameters, arguments, strict=False))
        return self.block(block, ChainMap(inner, dict(scope)), cases)

    def number(self, outlines: Outlines, most: int) -> Column:
        """Returns the single element of a condition or a count, which is drawn unless it is known."""
        number = None
        for outline in outlines:
            if 0 not in outline.elements:
                self._findings.depends_on_data = True
                outline.elements[0] = self.cases.draw(0, most)
            own = outline.elements[0]
            number = own if number is None else np.where(outline.cases, own, number)
        return number

    def _segment(self, segment: int, scope: MutableMapping[str, Outlines], cases: Array) -> Array:
        names = self._specializer.skeleton.plan.segments[segment].inputs
        own_states = self._specializer.skeleton.segments[segment].states
        results: dict[str, Outlines] = {}
        passed = np.zeros_like(cases)
        for common, outlines in together([scope[name] for name in names], cases):
            inputs = dict(zip(names, outlines, strict=True))
            inputs |= {name: replace(inputs[name], capacity=()) for name in own_states if name in inputs}
            values = DataValues(self._specializer, self._findings, self.cases, segment, inputs, scope)
            columns = InputColumns(self.cases, inputs, values.draw)
            for _ in range(_DRAWS):
                for specialization, served, sizes in self._served(segment, columns, common & ~passed):
                    passed |= served
                    for name, outline in _results(specialization, sizes, inputs, served):
                        results.setdefault(name, []).append(outline)
                if not values.draw_again(refused=common & ~passed, accepted=common & passed):
                    break
        scope.update((name, merged(outlines)) for name, outlines in results.items())
        return passed

    def _served(
        self, segment: int, columns: InputColumns, left: Array
    ) -> Iterator[tuple[Specialization, Array, dict[int, Column]]]:
        """Yields each specialization with the cases that it is the first to serve, and its sizes in those."""
        found = self._specializer.segments[segment]
        refusals = found.refusals
        usable = self._specializer.usable(segment, is_safe=self._is_safe)
        known: Iterator[Specialization | Refusal] = iter([*usable, *refusals])
        while left.any():
            case = None
            if (entry := next(known, None)) is None:
                if self.cases.are_optional and len(found.specializations) >= _MOST_WITH_OPTIONAL:
                    return
                if len(refusals) >= _MOST_REFUSALS:
                    if self._findings.unbounded:  # few of the values that were drawn make sense
                        return
                    raise NetconvError(
                        "The model refuses many of the combinations of sizes, in too many ways to go through, as in: "
                        f"{refusals[0].error} Give narrower ranges or a step, and give the first axes with --batch."
                    )
                case = self.cases.ranked(left, columns.weight(), _TYPICAL)
                entry = self._specializer.add(segment, columns.of_case(case), is_safe=self._is_safe)
            served, values = self._program(entry).run(columns, left)
            left = left & ~served
            if case is not None:  # so that the search goes on, should 64 bits not suffice for this case
                left.flat[case] = False
            if isinstance(entry, Specialization) and served.any():
                if entry not in self._findings.small_sizes:
                    self._findings.small_sizes[entry] = self._small_sizes(served, columns.weight())
                yield entry, served, values | {~number: literal for number, literal in enumerate(entry.literals)}

    def _small_sizes(self, served: Array, weight: Column) -> tuple[int, ...]:
        """Sizes that run quickly. They are not the very least, so that warming up on them leaves some room."""
        least = self.cases.at(weight, self.cases.ranked(served, weight, 0))
        case = self.cases.ranked(served & (weight <= _ROOM * least), weight, 1)
        return tuple(self.cases.at(size, case) for size in self.cases.sizes)

    def _program(self, entry: Specialization | Refusal) -> ColumnProgram:
        if id(entry) not in self._findings.programs:
            wanted = _wanted_sizes(entry) if isinstance(entry, Specialization) else ()
            self._findings.programs[id(entry)] = ColumnProgram(entry.size_program, wanted)
        return self._findings.programs[id(entry)]


def _passed_on(specialization: Specialization) -> list[SegmentOutput]:
    return [each for each in specialization.outputs if each.destination in (Destination.DEVICE, Destination.NOWHERE)]


def _wanted_sizes(specialization: Specialization) -> set[int]:
    wanted = {extent for each in specialization.inputs for extent in each.capacity}
    for output in _passed_on(specialization):
        wanted |= {*output.shape, output.offset}
        if output.buffer is not None:
            wanted.update(specialization.buffers[output.buffer].elements)
    return wanted


def _results(
    specialization: Specialization, sizes: Mapping[int, Column], inputs: Mapping[str, Outline], cases: Array
) -> Iterator[tuple[str, Outline]]:
    """Yields the segment's outputs, as `SegmentRunner` would make them."""
    appended = {each.name: each.capacity for each in specialization.inputs if each.is_appended_to}
    for output in _passed_on(specialization):
        outline = Outline(cases, output.dtype, tuple(sizes[size] for size in output.shape), labels=output.labels)
        if output.aliases in appended:
            outline = replace(outline, capacity=tuple(sizes[size] for size in appended[output.aliases]), labels=())
        elif output.aliases is not None:
            outline = replace(inputs[output.aliases], cases=cases)
        elif output.buffer is not None:
            outline = replace(outline, order=output.order, elements=_known(specialization, output, sizes))
        yield output.name, outline


def _known(specialization: Specialization, output: SegmentOutput, sizes: Mapping[int, Column]) -> dict[int, Column]:
    """The elements of an output that follows from weights and sizes alone."""
    assert output.buffer is not None
    buffer, start = specialization.buffers[output.buffer], sizes[output.offset]
    if isinstance(start, np.ndarray):
        return {}
    if buffer.kind == BufferKind.SIZES:
        return dict(enumerate(sizes[element] for element in buffer.elements[start:]))
    if buffer.constant and buffer.constant.array.size <= SMALL_TENSOR:
        return dict(enumerate(buffer.constant.array.ravel()[start:].tolist()))
    return {}
