"""Finds the tasks of a schedule whose programs give wrong results on a driver.

Programs that have no verdict yet run once, with the launches of the smallest task that uses them. They get random
data in buffers of their own, so the verdict does not depend on the caller's inputs, and no state is touched.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from netconv.base.errors import NetconvError, OutOfMemoryError
from netconv.ir.types import Array
from netconv.kernels.core.formula import Checked, Lookup, Output, walk
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import View
from netconv.runtime.checking.alone import run_alone
from netconv.runtime.checking.expectation import expectation_of
from netconv.runtime.checking.operands import random_operands, view_of
from netconv.runtime.checking.plain import NoReferenceError, PlainKernels
from netconv.runtime.checking.samples import SAMPLERS
from netconv.runtime.checking.verdicts import Verdict, read_verdict, save_verdict, verdict_path
from netconv.runtime.compiler.constants import ConstantPool
from netconv.runtime.compiler.schedule import Task
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.plan.failures import KernelFailure

log = logging.getLogger(__name__)

_MOST_TASKS = 3  # that are tried for one verdict, since a layer's weights may hide its results


def is_checked_on(device: Device) -> bool:
    """GPUs are checked, unless NETCONV_CHECK_KERNELS is 1 for every device, or 0 for none."""
    wanted = os.environ.get("NETCONV_CHECK_KERNELS", "")
    if wanted not in ("", "0", "1"):
        raise NetconvError(f"NETCONV_CHECK_KERNELS is 0 or 1, not {wanted!r}.")
    return wanted == "1" if wanted else device.acts_as_gpu or not device.description.is_cpu


def wrong_kernels(
    tasks: Iterable[Task], device: Device, target: Target, constants: ConstantPool
) -> list[KernelFailure]:
    """The tasks' programs must have been built. `constants` has their packed weights, and its lock must be held."""
    users: dict[tuple[str, ...], list[Task]] = defaultdict(list)
    for task in tasks:
        if _has_reference(task):
            users[tuple(launch.source for launch in task.launches)].append(task)
    failures = []
    for sources, alike in users.items():
        path = verdict_path(sources, device)
        verdict = read_verdict(path)
        if verdict is None and (verdict := _find_verdict(alike, device, target, constants)):
            save_verdict(path, verdict)
        if verdict and verdict.fault:
            reason = f"failed its first-run check on this driver: {verdict.fault}"
            for task in alike:
                variant = task.choice.candidate.variant.name
                failures.append(KernelFailure(task.layer.name, variant, reason, task.choice.is_forced))
    return failures


def _has_reference(task: Task) -> bool:
    if type(task.problem) not in SAMPLERS or task.choice.candidate.variant.is_fallback:
        return False
    outputs = (each for each in vars(task.problem).values() if isinstance(each, Output))
    # Random data would be out of range as an index.
    return not any(isinstance(part, Lookup | Checked) for output in outputs for part in walk(output.expression))


def empty_tasks(tasks: Iterable[Task]) -> list[Task]:
    """Lists the tasks that can be checked, but not at the present sizes."""
    return [task for task in tasks if _has_reference(task) and _is_empty(task)]


def _is_empty(task: Task) -> bool:
    return not task.problem.iterations or not all(view.size for view in task.problem.views())


def _find_verdict(tasks: Sequence[Task], device: Device, target: Target, constants: ConstantPool) -> Verdict | None:
    """Returns None if nothing could be shown, and then a later model or process tries again."""
    smallest = sorted((task for task in tasks if not _is_empty(task)), key=lambda task: task.problem.bytes_moved)
    for task in smallest[:_MOST_TASKS]:
        unchecked = f"{task.choice.candidate.variant.name} runs unchecked in layer {task.layer.name!r}"
        try:
            with translate_cl_errors("checking a kernel"), np.errstate(all="ignore"):
                verdict = _try(task, device, target, constants)
        except (NoReferenceError, OutOfMemoryError) as error:
            cause = "the check does not fit in memory" if isinstance(error, OutOfMemoryError) else error
            log.warning(f"{unchecked}, because {cause}.")
            return None
        if verdict:
            return verdict
        log.info(f"{unchecked}, whose output hardly depends on it.")
    return None


def _try(task: Task, device: Device, target: Target, constants: ConstantPool) -> Verdict | None:
    view = task.problem.output.view
    for operands in random_operands(task.problem):
        expectation = expectation_of(task, operands, PlainKernels(device, target))
        stored = run_alone(task, operands.data, device, partial(constants.pack, target=target))
        fault = expectation.mismatch(view_of(stored, view)) or _stray_write(operands.data[view.storage], stored, view)
        if fault or expectation.is_conclusive:
            return Verdict(fault=fault)
    return None


def _stray_write(before: Array, after: Array, view: View) -> str | None:
    """Compares the rest of the output's storage, which in an in-place concat holds other layers' results."""
    if view.size == view.storage.size:
        return None
    changed = before != after
    is_inside_only = np.count_nonzero(changed) == np.count_nonzero(view_of(changed, view))
    return None if is_inside_only else "it writes outside its output"
