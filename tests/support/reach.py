"""`pytest --require-reach` fails unless passing tests have used every gradient rule, kernel variant and lowering."""

import functools

import pytest

from netconv.kernels.registry import VARIANTS
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.execution.launcher import Launcher
from netconv.workflows.training.backward import RULES

RULE, LOWERING, VARIANT = "gradient rule", "lowering", "kernel variant"
PARTS = {
    RULE: set(RULES),
    LOWERING: set(LOWERINGS) - {"CastLike"},  # binding makes each a Cast
    VARIANT: {variant.name for variant in VARIANTS},
}

_reached = set()  # by the current test


def note(kind, *names):
    _reached.update((kind, name) for name in names)


def _noting(kind, name, function):
    @functools.wraps(function)
    def call(*arguments):
        result = function(*arguments)
        note(kind, name)
        return result

    return call


def _noting_variants(build):
    """A variant counts once it is built for a device. Being offered or scheduled is not enough."""

    def call(launcher, specialization, *arguments):
        build(launcher, specialization, *arguments)
        note(VARIANT, *(task.kernel.partition(":")[0] for task in specialization.tasks))

    return call


class Check:
    """The workers attach what a test has used to its report, and the main process gathers the reports."""

    def __init__(self):
        self._missing = {(kind, name) for kind, names in PARTS.items() for name in names}
        for kind, table in ((RULE, RULES), (LOWERING, LOWERINGS)):
            table.update({name: _noting(kind, name, function) for name, function in table.items()})
        Launcher.__init__ = _noting_variants(Launcher.__init__)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = yield
        report.reached = sorted(_reached)
        _reached.clear()
        return report

    def pytest_runtest_logreport(self, report):
        if report.passed:
            self._missing -= set(map(tuple, report.reached))

    def pytest_sessionfinish(self, session):
        if self._missing and not hasattr(session.config, "workerinput") and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for kind, names in PARTS.items():
            missing = sorted(name for own, name in self._missing if own == kind)
            line = f"{kind}s reached: {len(names) - len(missing)} of {len(names)}"
            terminalreporter.write_line(f"{line}. Missing: {', '.join(missing)}" if missing else line)
