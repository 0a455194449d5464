"""Runs one problem alone on random data, so that a candidate kernel can be compared with the default."""

from dataclasses import replace

import numpy as np

from netconv.base.errors import NetconvError
from netconv.ir.types import Array
from netconv.runtime.checking.operands import view_of
from netconv.runtime.compiler.schedule import Task
from netconv.runtime.compiler.selection import Choice
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.inspection.inspector import Inspector
from netconv.workflows.validation.metrics import compare

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-2


def run_alone(inspector: Inspector, task: Task, choice: Choice) -> Array:
    """Returns all of the storage that the output lies in, so that a stray write shows too."""
    storages = dict.fromkeys(view.storage for view in task.problem.views() if not view.is_constant)
    random = np.random.default_rng(0)
    data = {storage: (random.random(storage.size, np.float32) - 0.25).astype(storage.dtype) for storage in storages}
    alone = replace(task, choice=choice, launches=choice.launches(task.problem, inspector.selector.target))
    with translate_cl_errors("trying a kernel"):
        return inspector.run_alone(alone, data)


def fault_of(inspector: Inspector, task: Task, choice: Choice, expected: Array) -> str | None:
    """Returns why the choice must not be used, if there is a reason."""
    try:
        actual = run_alone(inspector, task, choice)
    except NetconvError as error:
        return str(error)
    ours, theirs = (view_of(each, task.problem.output.view) for each in (actual, expected))
    tolerance = _HALF_TOLERANCE if actual.dtype == np.float16 else _TOLERANCE
    for pair in ((ours.ravel(), theirs.ravel()), (actual, expected)):
        if not (comparison := compare("output", *pair, tolerance)).passed:
            return f"its output is wrong: {comparison.problem}"
    return None
