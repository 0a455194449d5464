"""Gives the executor a launcher for new sizes, and compiles a specialization for them if no session has one."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from netconv.analysis.states import growing_axes
from netconv.base.errors import DeviceError, NetconvError, abridged
from netconv.base.progress import Progress
from netconv.runtime.checking.checker import empty_tasks, wrong_kernels
from netconv.runtime.compiler.compiler import Compiler, CompileSettings
from netconv.runtime.compiler.input_sizes import InputSizes
from netconv.runtime.compiler.schedule import Schedule, Task
from netconv.runtime.compiler.support import check_float64
from netconv.runtime.device.devices import Device
from netconv.runtime.execution.building import build_programs, make_kernels
from netconv.runtime.execution.launcher import Launcher
from netconv.runtime.execution.segments import moved_to_front
from netconv.runtime.plan.failures import KernelError, KernelFailure
from netconv.runtime.plan.guard_inputs import GuardInputs
from netconv.runtime.plan.specialization import SizeValues, Specialization

log = logging.getLogger(__name__)


class Compiled(NamedTuple):
    specialization: Specialization
    schedule: Schedule  # for profiles and tuning, which ask more about a launch than the plan says
    unchecked: Sequence[Task] = ()  # the tasks that were empty in the first-run check


class SpecializationCache:
    """The latest specializations of each segment, for one set of settings. The compiler's lock guards it.

    One may have fallen back from a kernel that was wrong or failed to build, as it would for any other session.
    """

    def __init__(self) -> None:
        self.by_segment: dict[int, list[Compiled]] = defaultdict(list)

    def first_fitting(self, segment: int, inputs: GuardInputs) -> Compiled | None:
        known = self.by_segment[segment]
        return next((each for each in known if each.specialization.evaluate_sizes(inputs) is not None), None)


class CompilingSource(NamedTuple):
    """The source of a segment runner's launchers, which compiles with one set of settings."""

    on_demand: "OnDemandCompiler"
    settings: CompileSettings
    cache: SpecializationCache

    def launcher(self, segment: int, inputs: GuardInputs, recent: Sequence[Launcher]) -> tuple[Launcher, SizeValues]:
        if self.on_demand.is_repeatable:
            first = self.cache.first_fitting(segment, inputs)
            recent = [each for each in recent if first and each.specialization is first.specialization]
        for launcher in recent:
            if (sizes := launcher.specialization.evaluate_sizes(inputs)) is not None:
                break
        else:
            launcher = self.on_demand.new_launcher(self.settings, self.cache, segment, inputs)
            sizes = launcher.sizes
        if launcher in self.on_demand.unchecked:
            self.on_demand.check_late(launcher, sizes, self.settings)
        return launcher, sizes


class OnDemandCompiler:
    """One session's use of a compiler. It remembers the session's sizes, and the kernels that have failed."""

    def __init__(
        self, compiler: Compiler, pairs: Mapping[str, str], device: Device, progress: Progress, *, checks_kernels: bool
    ) -> None:
        self._compiler, self._device, self._progress = compiler, device, progress
        self.checks_kernels = checks_kernels
        # A training step takes the oldest specialization that fits, so its bits depend only on what was compiled.
        self.is_repeatable = bool(compiler.model.training_states)
        self.compilations = 0
        with compiler.lock:
            self.skeleton = compiler.skeleton(pairs)
        growing = growing_axes(compiler.model, pairs)
        self.input_sizes = [
            InputSizes(compiler.model, {name: axis for name, axis in growing.items() if name not in segment.states})
            for segment in self.skeleton.segments
        ]
        self.failures: Mapping[str, Sequence[KernelFailure]] = {}  # by layer
        self.schedules: WeakKeyDictionary[Launcher, Schedule] = WeakKeyDictionary()
        self.unchecked: WeakKeyDictionary[Launcher, Sequence[Task]] = WeakKeyDictionary()

    def new_launcher(
        self, settings: CompileSettings, cache: SpecializationCache, segment: int, inputs: GuardInputs
    ) -> Launcher:
        with self._compiler.lock:
            known = cache.by_segment[segment]
            if compiled := cache.first_fitting(segment, inputs):
                launcher = self._launcher(compiled.specialization, inputs, {})
            else:
                self.compilations += 1
                compiled, launcher = self._compile(settings, segment, inputs)
                known = [*known, compiled]
            cache.by_segment[segment] = known if self.is_repeatable else moved_to_front(compiled, known)
        self.schedules[launcher] = compiled.schedule
        if compiled.unchecked:
            self.unchecked[launcher] = compiled.unchecked
        return launcher

    def _compile(self, settings: CompileSettings, segment: int, inputs: GuardInputs) -> tuple[Compiled, Launcher]:
        """Compiles the segment again and again, until the driver takes all of its kernels, and none is wrong."""
        compiler, device = self._compiler, self._device
        while True:
            settings = replace(settings, selector=replace(settings.selector, failures=self.failures))
            schedule = self._schedule(settings, segment, inputs)
            if not device.has_float64:
                check_float64(schedule, device)
            launches = [each.launch for each in schedule.dispatch.merged]
            if self.checks_kernels or not launches:
                launches += [launch for task in schedule.tasks for launch in task.launches]
            sources = (launch.source for launch in launches)
            # That packs the weights, which takes long enough to be worth doing while the programs are built.
            make_specialization = partial(compiler.specialization, schedule, settings.selector.target)
            build_errors, specialization = build_programs(
                sources, device, self._progress, while_building=make_specialization
            )
            try:
                unchecked: Sequence[Task] = ()
                if self.checks_kernels:
                    # Only kernels that the driver takes can be checked, and the check should not compete for memory.
                    make_kernels(specialization, device, build_errors, owner=set())
                    unchecked = self._check(schedule.tasks, settings)
                launcher = self._launcher(specialization, inputs, build_errors)
                return Compiled(specialization, schedule, unchecked), launcher
            except KernelError as error:
                self.avoid(error)

    def _check(self, tasks: Sequence[Task], settings: CompileSettings) -> list[Task]:
        """Makes the first-run check, and returns the tasks that are empty at the present sizes."""
        if wrong := wrong_kernels(tasks, self._device, settings.selector.target, self._compiler.constants):
            raise KernelError(wrong)
        return empty_tasks(tasks)

    def check_late(self, launcher: Launcher, sizes: SizeValues, settings: CompileSettings) -> None:
        """Checks the tasks that have been empty so far, such as those on a detector's boxes, if they have work now."""
        with self._compiler.lock:
            if trace := self.schedules[launcher].trace:
                trace.values = sizes[: len(trace.values)]
            if len(empty_tasks(tasks := self.unchecked[launcher])) < len(tasks):
                self.unchecked[launcher] = self._check(tasks, settings)
        if not self.unchecked[launcher]:
            del self.unchecked[launcher]

    def _schedule(self, settings: CompileSettings, segment: int, inputs: GuardInputs) -> Schedule:
        try:
            return self._compiler.schedule(self.skeleton.segments[segment], inputs, self.input_sizes[segment], settings)
        except NetconvError as error:
            states = (link.input for link in self.skeleton.plan.states if link.input in inputs.tensors)
            has_carried_state = any(inputs.tensors[name].array is None for name in states)
            if not has_carried_state or self._compiler.model.training_states or isinstance(error, DeviceError):
                raise
            raise type(error)(f"{error} If the state of the last run does not fit these inputs, reset it.") from error

    def _launcher(
        self, specialization: Specialization, inputs: GuardInputs, build_errors: Mapping[str, str]
    ) -> Launcher:
        sizes = specialization.evaluate_sizes(inputs)
        assert sizes is not None
        return Launcher(specialization, self._device, sizes, build_errors)

    def avoid(self, error: KernelError) -> None:
        """Makes later specializations fall back from the kernels that have failed."""
        self.failures = with_failures(self.failures, error)


def with_failures(
    known: Mapping[str, Sequence[KernelFailure]], error: KernelError
) -> dict[str, Sequence[KernelFailure]]:
    """Adds the error's failures, by layer. Raises one again if avoiding it has been tried, or would ignore --kernel."""
    failures, layers = dict(known), defaultdict(list)
    for failure in dict.fromkeys(error.failures):
        if failure in known.get(failure.layer, ()) or (failure.is_forced and not failure.largest_group):
            raise KernelError([failure]) from error
        failures[failure.layer] = (*failures.get(failure.layer, ()), failure)
        if failure.largest_group is None:
            layers[str(failure)].append(repr(failure.layer))
    for problem, names in layers.items():
        log.warning(f"Trying the next kernel for {abridged(names)}, because {problem}")
    return failures
