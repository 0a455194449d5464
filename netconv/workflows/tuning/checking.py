"""Runs one problem alone on random data, so that a candidate kernel can be compared with the default."""

from dataclasses import replace

import numpy as np

from netconv.base.errors import NetconvError
from netconv.ir.types import Array
from netconv.kernels.core.view import View
from netconv.runtime.compiler.schedule import Schedule, Task
from netconv.runtime.compiler.selection import Choice
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.inspection.inspector import Inspector
from netconv.workflows.validation.metrics import compare

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-2


def run_alone(inspector: Inspector, task: Task, choice: Choice) -> Array:
    """Returns all of the storage that the output lies in, so that a stray write shows too."""
    storages = dict.fromkeys(view.storage for view in task.problem.views() if not view.is_constant)
    wholes = {str(number): View(storage, 0, (storage.size,), (1,)) for number, storage in enumerate(storages)}
    random = np.random.default_rng(0)
    data = {name: (random.random(view.size, np.float32) - 0.25).astype(view.dtype) for name, view in wholes.items()}
    output = next(view for view in wholes.values() if view.storage is task.problem.output.view.storage)
    alone = replace(task, choice=choice, launches=choice.launches(task.problem, inspector.selector.target))
    with translate_cl_errors("trying a kernel"):
        result: Array = inspector.replay_alone(Schedule.of_tasks([alone], wholes, {"y": output}), data).download()["y"]
    return result


def fault_of(inspector: Inspector, task: Task, choice: Choice, expected: Array) -> str | None:
    """Returns why the choice must not be used, if there is a reason."""
    try:
        actual = run_alone(inspector, task, choice)
    except NetconvError as error:
        return str(error)
    ours, theirs = (
        replace(task.problem.output.view, storage=View.constant(a).storage).values() for a in (actual, expected)
    )
    tolerance = _HALF_TOLERANCE if actual.dtype == np.float16 else _TOLERANCE
    for pair in ((ours.ravel(), theirs.ravel()), (actual, expected)):
        if not (comparison := compare("output", *pair, tolerance)).passed:
            return f"its output is wrong: {comparison.problem}"
    return None
