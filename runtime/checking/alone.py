"""Runs tasks apart from any session, in buffers of their own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from netconv.ir.types import Array
from netconv.kernels.core.view import Storage, View
from netconv.runtime.compiler.constants import ConstantPool
from netconv.runtime.compiler.schedule import Schedule, Task
from netconv.runtime.compiler.tables import Pack, make_specialization
from netconv.runtime.device.devices import Device
from netconv.runtime.execution.range_flags import ignore_warning
from netconv.runtime.execution.standalone import StandalonePlan
from netconv.runtime.plan.plan import Block, Plan, SegmentPlan


def standalone_of(schedule: Schedule, device: Device, pack: Pack | None = None) -> StandalonePlan:
    """Makes a plan of a schedule that belongs to no model. Without `pack`, it shares no constants."""
    specialization = make_specialization(schedule, pack or partial(ConstantPool().pack, target=None))
    names, outputs = tuple(schedule.inputs), tuple(name for name, _ in schedule.outputs)
    return StandalonePlan(Plan(names, outputs, Block((0,), outputs), (SegmentPlan(names, (specialization,)),)), device)


def run_alone(task: Task, data: Mapping[Storage, Array], device: Device, pack: Pack | None = None) -> Array:
    """Returns all of the storage that the output lies in, so that a stray write shows too.

    `data` has the contents of each storage that is no constant, and is not changed. A loop runs its first iteration.
    """
    wholes = {str(number): _whole(storage) for number, storage in enumerate(data)}
    once = replace(task, problem=replace(task.problem, loop=None))
    plan = standalone_of(
        Schedule.of_tasks([once], wholes, {"y": _whole(task.problem.output.view.storage)}), device, pack
    )
    inputs = dict(zip(wholes, data.values(), strict=True))
    result: Array = plan.executor.attempt(plan.runner, inputs, ignore_warning).outputs["y"]
    return result


def _whole(storage: Storage) -> View:
    return View(storage, 0, (storage.size,), (1,))
