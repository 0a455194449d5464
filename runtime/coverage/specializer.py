"""Compiles the specializations of a plan that is made ahead of time, and keeps them in the order that runs try them."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from netconv.analysis.states import growing_axes
from netconv.base.errors import DeviceError, NetconvError, UnsupportedError, abridged
from netconv.base.size_program import SizeProgram
from netconv.ir.node import Constant
from netconv.ir.ops.searches import LEADING
from netconv.kernels.core.fused_convs import FusedConvs
from netconv.kernels.core.problems import IntegerConv
from netconv.runtime.compiler.compiler import Compiler, CompileSettings
from netconv.runtime.compiler.input_sizes import InputSizes
from netconv.runtime.compiler.schedule import Schedule, Task
from netconv.runtime.compiler.selection import able_variants
from netconv.runtime.plan.guard_inputs import RANDOM_KEY, GuardInputs, split_key
from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan.signature import Signature
from netconv.runtime.plan.specialization import Specialization

MOST_SPECIALIZATIONS = 64  # of one segment, and as many safe ones
_IF_RARE = "If a Session of the model runs it, compile again with it as --input."


class Refusal(NamedTuple):
    """The sizes for which the program's guards hold all end in an error like this one."""

    size_program: SizeProgram
    error: NetconvError


@dataclass
class SegmentCoverage:
    specializations: list[Specialization] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


class Specializer:
    def __init__(
        self,
        compiler: Compiler,
        pairs: Mapping[str, str],
        signature: Signature,
        settings: CompileSettings,
        on_compile: Callable[[int, GuardInputs], object] = lambda segment, inputs: None,
    ) -> None:
        self._compiler, self._on_compile = compiler, on_compile
        self.skeleton = compiler.skeleton(pairs)
        self.segments = [SegmentCoverage() for _ in self.skeleton.segments]
        self.schedules: dict[Specialization, Schedule] = {}
        self.safe: set[Specialization] = set()  # those that only a repeated run needs
        operations = (op for segment in self.skeleton.segments for group in segment.groups for op in group)
        self.counted = {op.inputs[1]: op.inputs[0] for op in operations if op.op == LEADING}  # each count's buffer
        self.is_sampled = False  # whether some cases were never tried
        self.usual_settings = settings
        # Weights that are stored as half are known to fit, and the safe specializations can then share them.
        weights = {tensor.name for tensor in compiler.model.tensors() if isinstance(tensor, Constant)}
        selector = replace(settings.selector, target=replace(settings.selector.target, is_outlier_safe=True))
        self._safe_settings = CompileSettings(selector, settings.half & weights)
        self.growing_axes = growing_axes(compiler.model, pairs)
        ranged = signature.input_dims()
        self._input_sizes = [
            InputSizes(
                compiler.model,
                {name: axis for name, axis in self.growing_axes.items() if name not in segment.states},
                ranged,
            )
            for segment in self.skeleton.segments
        ]

    def plan(self) -> Plan:
        segments = []
        for planned, found in zip(self.skeleton.plan.segments, self.segments, strict=True):
            gap = f"The model refuses some sizes, as in: {found.refusals[0].error}" if found.refusals else ""
            if self.is_sampled:
                gap = f"Either the model refuses this input, or it is too rare to have been tried. {_IF_RARE}"
            segments.append(planned._replace(specializations=tuple(found.specializations), gap=gap))
        allows_zero_copy = self.usual_settings.selector.target.family == "cpu"
        return replace(self.skeleton.plan, segments=tuple(segments), allows_zero_copy=allows_zero_copy)

    def usable(self, segment: int, *, is_safe: bool) -> list[Specialization]:
        return [each for each in self.segments[segment].specializations if not (is_safe and each.has_fallback)]

    def add(self, segment: int, inputs: GuardInputs, *, is_safe: bool) -> Specialization | Refusal:
        """Compiles the segment for these inputs, which none of its usable specializations serves."""
        found = self.segments[segment]
        if sum((each in self.safe) == is_safe for each in found.specializations) >= MOST_SPECIALIZATIONS:
            raise self._too_many(segment)
        settings = self._safe_settings if is_safe else self.usual_settings
        sizes = self._input_sizes[segment]
        try:
            schedule = self._compiler.schedule(self.skeleton.segments[segment], inputs, sizes, settings)
        except DeviceError:
            raise
        except NetconvError as error:
            assert sizes.last_trace is not None
            found.refusals.append(Refusal(sizes.last_trace.until_error(), error))
            return found.refusals[-1]
        self._on_compile(segment, inputs)
        plain = self._compiler.specialization(schedule, settings.selector.target)
        remedies = (_remedy(task, settings) for task in schedule.tasks)
        tasks = tuple(task._replace(remedy=remedy) for task, remedy in zip(plain.tasks, remedies, strict=True))
        specialization = replace(plain, tasks=tasks, has_fallback=not is_safe and any(map(_may_warn, schedule.tasks)))
        found.specializations.append(specialization)
        self.schedules[specialization] = schedule
        if is_safe:
            self.safe.add(specialization)
        return specialization

    def layers_of(self, segment: int, reading: str | None = None) -> str:
        operations = [operation for group in self.skeleton.segments[segment].groups for operation in group]
        chosen = [each for each in operations if reading in each.inputs] or operations
        return abridged(dict.fromkeys(f"{each.name!r} ({each.op.partition('/')[0]})" for each in chosen))

    def _too_many(self, segment: int) -> UnsupportedError:
        keys = (key for each in self.segments[segment].specializations for key in each.size_program.keys)
        read = dict.fromkeys(name for name, part in map(split_key, keys) if part == "elements")
        values = [repr(name.partition("\0")[0]) for name in read if name not in self.counted and name != RANDOM_KEY]
        way_out = "Give narrower ranges or a step, as in --input-shape NAME=64:512:32."
        if values:
            way_out = f"Their sizes depend on the values in {abridged(values)}, so make those constants if you can."
        return UnsupportedError(
            f"The layers {self.layers_of(segment)} need more than {MOST_SPECIALIZATIONS} specializations, which is the "
            f"limit for a plan. {way_out} A Session of the model itself takes any size."
        )


def _may_warn(task: Task) -> bool:
    """Whether the task's kernel can meet a hazard that the safe settings avoid."""
    spreads = task.choice.candidate.variant.fails_on_outliers and not isinstance(task.problem, IntegerConv)
    return spreads or task.problem.output.view.storage.is_narrowed


def _remedy(task: Task, settings: CompileSettings) -> str:
    target, layer = settings.selector.target, task.layer.name
    variants = [each.variant for each in task.choice.ranked if each.variant is not task.choice.candidate.variant]
    if isinstance(task.problem, FusedConvs):  # asking for the kernel of a single convolution splits the group
        variants += sorted(able_variants(task.problem.parts[0], target), key=lambda each: each.is_fallback)
    if variants:
        return f"To avoid that kernel, compile with --kernel {shlex.quote(f'{layer}={variants[0].name}')}"
    other = "gpu" if target.family == "cpu" else "cpu"
    return f"This family has no other kernel for it, so try compiling with --kernel-family {other}"
