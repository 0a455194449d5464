"""`pytest --round-trip-plans` turns each plan that a test makes into bytes and back, and compares the bits of a run.

The first run that takes a specialization is noted. It is repeated when the test has ended and its patches are gone.
`--plans-in-c` repeats it in the C library too.
"""

import copy
import weakref
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from netconv.runtime.coverage.control import CONTROLS
from netconv.runtime.execution.executor import Executor
from netconv.runtime.execution.range_flags import ignore_warning
from netconv.runtime.execution.reordering import Reorderer
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.execution.standalone import StandalonePlan
from netconv.runtime.execution.values import Value
from netconv.runtime.inspection.replay import Replay
from netconv.runtime.plan.compiled import CompiledPlan, PlanDevice
from netconv.runtime.plan.guard_inputs import RANDOM_KEY
from netconv.runtime.plan.plan import control_steps
from netconv.runtime.plan.serialization import from_bytes, to_bytes
from netconv.runtime.plan.signature import MOST_AXES, Dimension, PlannedInput, PlannedOutput, Signature
from netconv.runtime.plan.specialization import Destination, PackedConstant
from tests.support.c_runner import CSession, type_names


@dataclass
class Run:
    executor: Executor  # a snapshot from before the run, with the specializations that the run took in its plan
    inputs: dict
    outputs: dict
    next_state: dict


def assert_same_bits(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_bits(ours, theirs)
    elif expected is None or expected.dtype.kind == "O":
        assert np.array_equal(actual, expected)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes(), "the plan gives other bits after a round trip"


def around(plan, device, inputs):
    """Makes a compiled plan of a session's own, for exactly these inputs."""
    specializations = (each for segment in plan.segments for each in segment.specializations)
    sources = (launch.source for each in specializations for launch in each.dispatch.merged or each.launches)
    binaries = {source: PackedConstant(np.frombuffer(device.programs.binary(source), np.uint8)) for source in sources}
    signature = Signature(
        (),
        tuple(PlannedInput(name, array.dtype, array.shape) for name, array in inputs.items()),
        tuple(PlannedOutput(name, np.dtype("f4"), None) for name in plan.outputs),
    )
    planned = PlanDevice(str(device), device.description.kind, device.exact_identity, False, "")
    return CompiledPlan(planned, signature, plan, binaries)


def repeat(run, *, in_c=False):
    before, device = run.executor, run.executor.copier.device
    if any(each.array.dtype.kind == "O" for each in constants_of(before.plan)):  # a plan's file holds no strings
        return
    data = to_bytes(CompiledPlan(PlanDevice("", "", "", False, ""), Signature((), (), ()), before.plan))
    compiled = from_bytes(data)
    assert to_bytes(compiled) == data
    standalone = StandalonePlan(compiled.plan, device, before._seed)
    executor = standalone.executor
    executor.runs = before.runs
    for name in before.state:
        executor.write_state(name, before.read_state(name))
    attempt = executor.attempt(standalone.runner, run.inputs, ignore_warning)
    assert_same_bits(attempt.outputs, run.outputs)
    for name, value in run.next_state.items():
        assert_same_bits(executor.copier.new_array(attempt.state[name]), before.copier.new_array(value))
    return in_c and repeat_in_c(run)


def constants_of(plan):
    buffers = (buffer for segment in plan.segments for each in segment.specializations for buffer in each.buffers)
    return [*plan.constants.values(), *(buffer.constant for buffer in buffers if buffer.constant)]


def repeat_in_c(run):
    """Returns whether the plan is one that the C runner takes: `compile` refuses the others."""
    before, device = run.executor, run.executor.copier.device
    plan, inputs = before.plan, {name: before.read_state(name) for name in before.state} | run.inputs
    specializations = [each for segment in plan.segments for each in segment.specializations]
    outputs = [output for each in specializations for output in each.outputs]
    arrays = [*inputs.values(), *(constant.array for constant in constants_of(plan))]
    is_random = any(RANDOM_KEY in key for each in specializations for key in each.size_program.keys)
    if (
        any(step.op not in CONTROLS for step in control_steps(plan.main))
        or not all(hasattr(each, "dtype") and each.dtype.name in type_names() for each in (*arrays, *outputs))
        or any(each.destination == Destination.PROBE or len(each.shape) > MOST_AXES for each in outputs)
        or (is_random and before.runs)  # it could only start from the first draws
    ):
        return False
    # A state's next value may have another shape, which the signature must then allow.
    compiled = around(plan, device, inputs)
    if before.plan.states:
        return _with_states(run, compiled, inputs)
    assert_same_bits(CSession(to_bytes(compiled), device, seed=before._seed).run(inputs), run.outputs)
    return True


def _with_states(run, compiled, inputs):
    before, dimensions, planned = run.executor, [], []
    for each in compiled.signature.inputs:
        planned.append(each._replace(axes=tuple(~(len(dimensions) + axis) for axis in range(len(each.axes)))))
        dimensions += [Dimension("any", 0, 2**30)] * len(each.axes)
    signature = replace(compiled.signature, dimensions=tuple(dimensions), inputs=tuple(planned))
    session = CSession(to_bytes(replace(compiled, signature=signature)), before.copier.device, seed=before._seed)
    assert_same_bits(session.run(inputs), run.outputs)
    for name, value in run.next_state.items():
        assert_same_bits(session.read_state(name), before.copier.new_array(value))
    return True


class Check:
    """The workers attach their counts to the reports, and the main process adds them up."""

    def __init__(self, in_c):
        self._runs, self._seen, self._in_c = [], weakref.WeakSet(), in_c
        self._totals = Counter()
        attempt, prepare, replay = Executor.attempt, SegmentRunner.prepare, Replay.__init__
        reordered = Reorderer.reordered

        def noting_prepare(runner, segment, *arguments):
            run = prepare(runner, segment, *arguments)
            vars(runner).setdefault("taken", {}).setdefault(run.launcher.specialization, segment)
            return run

        def noting_attempt(executor, runner, inputs, *arguments):
            runner.taken = {}
            result = attempt(executor, runner, inputs, *arguments)
            self._note(executor, runner, executor.runs, inputs, lambda: result.outputs, result.state)
            return result

        def noting_replay(made, executor, runner, inputs, *arguments):
            runner.taken = {}
            replay(made, executor, runner, inputs, *arguments)
            self._note(
                executor, runner, executor.runs - 1, inputs, made.download, {}
            )  # it has the last run's random draws

        def forgetting_reordered(reorderer, *arguments):
            """A reordering writes into the buffers of earlier states, so the runs on those cannot be repeated."""
            if self._runs:
                self._runs = [run for run in self._runs if run.executor.reorderer is not reorderer]
            return reordered(reorderer, *arguments)

        SegmentRunner.prepare, Executor.attempt, Replay.__init__ = noting_prepare, noting_attempt, noting_replay
        Reorderer.reordered = forgetting_reordered

    def _note(self, executor, runner, runs, inputs, outputs, next_state):
        taken = vars(runner).pop("taken")
        if self._runs is None or all(specialization in self._seen for specialization in taken):
            return
        if executor.on_device or any(isinstance(each, Value) for each in inputs.values()):  # a plan's runs take arrays
            return
        self._seen.update(taken)
        segments = [
            segment._replace(
                specializations=tuple(specialization for specialization, own in taken.items() if own == number)
            )
            for number, segment in enumerate(executor.plan.segments)
        ]
        snapshot = copy.copy(executor)
        snapshot.plan, snapshot.runs = replace(executor.plan, segments=tuple(segments)), runs
        self._runs.append(Run(snapshot, copy.deepcopy(dict(inputs)), copy.deepcopy(outputs()), next_state))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        if item.get_closest_marker("measures_memory"):  # the noted runs would count
            self._runs = None
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item):
        result = yield
        runs, self._runs = self._runs or [], None
        try:
            in_c = sum(bool(repeat(run, in_c=self._in_c)) for run in runs)
        finally:
            self._runs = []
        item.user_properties.append(("round trips", {"Python": len(runs), "C": in_c}))
        return result

    def pytest_runtest_logreport(self, report):
        if report.when == "teardown":
            self._totals.update(dict(report.user_properties).get("round trips", {}))

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"plans with the same bits after a round trip: {dict(+self._totals)}")
