"""Turns a schedule into a specialization: the same launches as plain tables, in which every size is a SizeRef."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from netconv.base.size_program import SizeProgram
from netconv.ir.sizes.size import Size, size_hint
from netconv.ir.sizes.trace import DataDependent
from netconv.kernels.core.formula import Checked, walk
from netconv.kernels.core.launch import RANGE_FLAGS, Launch
from netconv.kernels.core.view import Storage, View
from netconv.runtime.compiler.lowering.segment import OutputView
from netconv.runtime.compiler.schedule import Schedule, Task
from netconv.runtime.plan.specialization import (
    Buffer,
    BufferKind,
    Destination,
    KernelArgument,
    PackedConstant,
    PlannedDispatch,
    PlannedLaunch,
    PlannedLayer,
    PlannedLoop,
    PlannedTask,
    SegmentInput,
    SegmentOutput,
    SizeLabel,
    SizeRef,
    Specialization,
)

Pack = Callable[[Sequence[Storage]], Mapping[Storage, PackedConstant]]


def make_specialization(schedule: Schedule, pack: Pack) -> Specialization:
    """The schedule's trace must be closed. `pack` gives the contents of its constants."""
    return _Tabulator(schedule).specialization(pack)


class _Tabulator:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._literals: dict[tuple[type, Any], SizeRef] = {}
        self._buffers: dict[Storage, int] = {}
        self._label_names: dict[Hashable, str] = {}

    def specialization(self, pack: Pack) -> Specialization:
        schedule = self._schedule
        inputs = tuple(self._input(name, view) for name, view in schedule.inputs.items())
        ordered = [
            (launch, index, task.output_size) for index, task in enumerate(schedule.tasks) for launch in task.launches
        ]
        launches = tuple(self._launch(*each, number) for number, each in enumerate(ordered))
        outputs = tuple(self._output(name, result) for name, result in schedule.outputs)
        loops = self._loops()
        dispatch = self._dispatch()
        buffers = self._buffer_table(pack)
        works = [*(layer.work for layer in schedule.layers), *(task.layer for task in schedule.tasks)]
        layers = {id(work): work for work in works}
        positions = {key: position for position, key in enumerate(layers)}
        return Specialization(
            size_program=schedule.trace.program if schedule.trace else SizeProgram(),
            literals=tuple(number for _, number in self._literals),
            inputs=inputs,
            outputs=outputs,
            buffers=buffers,
            launches=launches,
            loops=loops,
            layers=tuple(PlannedLayer(w.name, w.type, w.status, w.reason, tuple(w.names)) for w in layers.values()),
            tasks=tuple(self._task(task, positions[id(task.layer)]) for task in schedule.tasks),
            dispatch=dispatch,
        )

    def _reference(self, size: Any) -> SizeRef:
        if type(size) is Size and size.trace is self._schedule.trace:
            return size.number
        number = size_hint(size)
        number = number if type(number) is float else int(number)
        return self._literals.setdefault((type(number), number), -1 - len(self._literals))

    def _references(self, sizes: Sequence[Any]) -> tuple[SizeRef, ...]:
        return tuple(map(self._reference, sizes))

    def _buffer(self, storage: Storage) -> int:
        return self._buffers.setdefault(storage, len(self._buffers))

    def _input(self, name: str, view: View) -> SegmentInput:
        capacity = self._references(self._schedule.capacities.get(name, ()))
        return SegmentInput(name, self._buffer(view.storage), capacity, name in self._schedule.appended)

    def _launch(self, launch: Launch, task_index: int, output_size: int = 1, number: int = 0) -> PlannedLaunch:
        arguments = []
        for argument in launch.arguments:
            if isinstance(argument, View):
                offset = number if argument is RANGE_FLAGS else argument.offset
                arguments.append(KernelArgument(self._reference(offset), self._buffer(argument.storage)))
            else:
                arguments.append(KernelArgument(self._reference(argument)))
        extents, size = self._references(launch.extents), self._reference(output_size)
        return PlannedLaunch(launch.source, launch.name, tuple(arguments), extents, launch.local_size, size, task_index)

    def _dispatch(self) -> PlannedDispatch:
        merged, most_cores, is_brief, reason = self._schedule.dispatch
        launches = tuple(self._launch(*each) for each in merged)
        return PlannedDispatch(launches, most_cores, self._reference(is_brief) if size_hint(is_brief) else None, reason)

    def _output(self, name: str, result: OutputView) -> SegmentOutput:
        view = result.view
        labels = tuple(self._label(size, f"{name}[{axis}]") for axis, size in enumerate(view.shape))
        return SegmentOutput(
            name,
            result.destination,
            view.dtype,
            shape=self._references(view.shape),
            buffer=None if result.destination == Destination.NOWHERE else self._buffer(view.storage),
            offset=self._reference(view.offset),
            has_own_buffer=result.has_own_storage,
            aliases=result.aliases,
            order=result.order,
            labels=labels,
        )

    def _label(self, size: int, new_name: str) -> SizeLabel | None:
        label = self._schedule.trace.label_of(size) if self._schedule.trace else None
        if label is None:
            return None
        inner = label.label if isinstance(label, DataDependent) else label
        name = inner if isinstance(inner, str) else self._label_names.setdefault(inner, new_name)
        return SizeLabel(name, depends_on_data=isinstance(label, DataDependent))

    def _loops(self) -> tuple[PlannedLoop, ...]:
        loops, start = [], 0
        for loop, tasks in itertools.groupby(self._schedule.tasks, lambda task: task.problem.loop):
            stop = start + sum(len(task.launches) for task in tasks)
            if loop:
                advances = {
                    self._buffers[s]: self._reference(n) for s, n in loop.advances.items() if s in self._buffers
                }
                loops.append(PlannedLoop(start, stop, self._reference(loop.iterations), advances))
            start = stop
        return tuple(loops)

    def _buffer_table(self, pack: Pack) -> tuple[Buffer, ...]:
        schedule = self._schedule
        external = schedule.external_storages
        kinds = {storage: _kind(storage, is_external=storage in external) for storage in self._buffers}
        constants = pack([storage for storage, kind in kinds.items() if kind == BufferKind.CONSTANT])
        lifetimes, end = _lifetimes(schedule)
        buffers = []
        for storage, kind in kinds.items():
            # Sizes are written only when they change, so nothing else may use their memory.
            first, last = lifetimes[storage] if kind == BufferKind.TEMPORARY else (0, end)
            elements = self._references(storage.elements or ()) if kind == BufferKind.SIZES else ()
            if storage.addressed:
                elements = self._references([self._buffers[each] for each in storage.addressed])
            size = self._reference(storage.size)
            buffers.append(Buffer(kind, storage.dtype, size, first, last, constants.get(storage), elements))
        return tuple(buffers)

    def _task(self, task: Task, layer: int) -> PlannedTask:
        choice, stored = task.choice, task.problem.output.view
        checks = {part.problem for part in walk(task.problem.output.expression) if isinstance(part, Checked)}
        return PlannedTask(
            layer,
            kernel=choice.candidate.name,
            reason=choice.note or ("forced" if choice.is_forced else "the lowest estimated cost"),
            is_forced=choice.is_forced,
            has_forced_local_size=choice.is_forced and choice.local_size is not None,
            stored_as=stored.dtype,
            storage_reason=self._storage_reason(task),
            batch_slice=task.batch_slice,
            failure=min(checks) if len(checks) == 1 else "an index is out of range. Check the model's inputs.",
        )

    def _storage_reason(self, task: Task) -> str:
        """A batch slice writes to a storage of its own, so its reason is that of its layer's whole result."""
        stored = task.problem.output.view
        views = [problem.output.view for problem in task.layer.problems] if task.batch_slice else [stored]
        reasons = self._schedule.storage_reasons
        return next((reasons[v.storage] for v in views if v.dtype == stored.dtype and v.storage in reasons), "")


def _kind(storage: Storage, *, is_external: bool) -> BufferKind:
    if storage is RANGE_FLAGS.storage:
        return BufferKind.RANGE_FLAGS
    if is_external:
        return BufferKind.EXTERNAL
    if storage.addressed:
        return BufferKind.ADDRESSES
    if storage.elements is not None:
        return BufferKind.SIZES
    return BufferKind.TEMPORARY if storage.contents is None else BufferKind.CONSTANT


def _lifetimes(schedule: Schedule) -> tuple[dict[Storage, tuple[int, int]], int]:
    """Returns the first and the last moment at which each storage is used, and the moment of the download."""
    moments: list[Sequence[View | int]] = [[]]  # the upload
    for loop, tasks in itertools.groupby(schedule.tasks, lambda task: task.problem.loop):
        launches = [launch.arguments for task in tasks for launch in task.launches]
        moments += [list(itertools.chain(*launches))] if loop else launches
    moments.append([result.view for _, result in schedule.outputs])
    lifetimes: dict[Storage, tuple[int, int]] = {}
    for moment, arguments in enumerate(moments):
        for storage in (argument.storage for argument in arguments if isinstance(argument, View)):
            lifetimes[storage] = (lifetimes.get(storage, (moment,))[0], moment)
    return lifetimes, len(moments) - 1
