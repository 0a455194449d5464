"""`pytest --round-trip-plans` turns each plan that a test makes into bytes and back, and compares the bits of a run.

The first run that takes a specialization is noted. It is repeated when the test has ended and its patches are gone.
"""

import copy
import weakref
from dataclasses import dataclass, replace

import numpy as np
import pytest

from netconv.runtime.execution.executor import Executor
from netconv.runtime.execution.range_flags import ignore_warning
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.execution.standalone import StandalonePlan
from netconv.runtime.inspection.replay import Replay
from netconv.runtime.plan.serialization import from_bytes, to_bytes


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


def repeat(run):
    before = run.executor
    data = to_bytes(before.plan)
    plan = from_bytes(data)
    assert to_bytes(plan) == data
    standalone = StandalonePlan(plan, before.copier.device, before._seed)
    executor = standalone.executor
    executor.runs = before.runs
    for name in before.state:
        executor.write_state(name, before.read_state(name))
    attempt = executor.attempt(standalone.runner, run.inputs, ignore_warning)
    assert_same_bits(attempt.outputs, run.outputs)
    for name, value in run.next_state.items():
        assert_same_bits(executor.copier.new_array(attempt.state[name]), before.copier.new_array(value))


class Check:
    """The workers attach their counts to the reports, and the main process adds them up."""

    def __init__(self):
        self._runs, self._seen, self._total = [], weakref.WeakSet(), 0
        attempt, prepare, replay = Executor.attempt, SegmentRunner.prepare, Replay.__init__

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

        SegmentRunner.prepare, Executor.attempt, Replay.__init__ = noting_prepare, noting_attempt, noting_replay

    def _note(self, executor, runner, runs, inputs, outputs, next_state):
        taken = vars(runner).pop("taken")
        if self._runs is None or all(specialization in self._seen for specialization in taken):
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
            for run in runs:
                repeat(run)
        finally:
            self._runs = []
        item.user_properties.append(("round trips", len(runs)))
        return result

    def pytest_runtest_logreport(self, report):
        if report.when == "teardown":
            self._total += dict(report.user_properties).get("round trips", 0)

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"plans with the same bits after a round trip: {self._total}")
