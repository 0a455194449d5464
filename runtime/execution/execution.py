"""One run of a plan: goes through its steps, runs the segments and directs the branches and loops."""

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial

from netconv.base.arrays import Array, Shape
from netconv.base.errors import NetconvError
from netconv.runtime.execution.control import LOOPS, Body
from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.launcher import Launcher, Meanwhile
from netconv.runtime.execution.range_flags import NO_FINDINGS
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.execution.sequences import SEQUENCE_STEPS, Operands
from netconv.runtime.execution.values import Item
from netconv.runtime.plan.program import Block, ControlStep

Scope = Mapping[str, Item]


class Execution:
    """`iterations` always lists the iteration that each enclosing loop is in. Random draws depend on it."""

    def __init__(
        self, segments: SegmentRunner, copier: Copier, random_key: Callable[[Shape], Array], meanwhile: Meanwhile = None
    ) -> None:
        self._segments, self._copier, self._random_key, self._meanwhile = segments, copier, random_key, meanwhile
        self.findings = NO_FINDINGS
        self.launchers = Counter[Launcher]()  # how often each has run
        self.controls: dict[ControlStep, None] = {}  # those that have run, in order

    def run(self, main: Block, given: Scope) -> list[Item]:
        """Returns the main block's outputs. `given` has the inputs, and the plan's constants."""
        results = self._run_block(main, dict(given), ())
        if self._meanwhile:  # no segment has run
            self._meanwhile()
        return results

    def _run_block(self, block: Block, scope: MutableMapping[str, Item], iterations: Shape) -> list[Item]:
        for step in block.steps:
            if isinstance(step, ControlStep):
                scope.update(self.run_control(step, scope, iterations))
            else:
                scope.update(self.run_segment(step, scope, iterations))
        return [scope[name] for name in block.outputs]

    def run_segment(self, segment: int, scope: Scope, iterations: Shape) -> Scope:
        run = self._segments.prepare(segment, scope, partial(self._random_key, iterations))
        self.launchers[run.launcher] += 1
        meanwhile, self._meanwhile = self._meanwhile, None
        if (findings := run.run(meanwhile)) is not NO_FINDINGS:
            self.findings |= findings
        return run.outputs

    def run_control(self, step: ControlStep, scope: MutableMapping[str, Item], iterations: Shape) -> Scope:
        self.controls.setdefault(step)
        given = Operands([scope[name] if name else None for name in step.inputs], step.attributes, self._copier)

        def run_body(block: Block, arguments: Sequence[Item], iteration: int | None = None) -> list[Item]:
            if len(arguments) != len(block.parameters):
                raise ValueError(f"its body takes {len(block.parameters)} inputs, and is given {len(arguments)}")
            inner = ChainMap(dict(zip(block.parameters, arguments, strict=True)), scope)
            return self._run_block(block, inner, iterations if iteration is None else (*iterations, iteration))

        try:
            if step.op in SEQUENCE_STEPS:
                results = [SEQUENCE_STEPS[step.op](given)]
            elif step.op == "If":
                results = run_body(step.bodies["then_branch" if given.number(0) else "else_branch"], [])
            else:
                results = LOOPS[step.op](given, Body(step.bodies["body"], partial(run_body, step.bodies["body"])))
        except ValueError as error:
            raise NetconvError(f"Layer {step.name!r} ({step.op}): {error}.") from error
        return dict(zip(step.outputs, results, strict=False))
