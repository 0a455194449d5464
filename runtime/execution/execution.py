"""One run of a plan: goes through its steps, runs the segments and directs the branches and loops."""

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial

from netconv.base.arrays import Array, Shape
from netconv.base.errors import NetconvError
from netconv.runtime.execution.control import LOOPS, Body
from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.launcher import Launcher, Prefetch
from netconv.runtime.execution.range_flags import OnWarning, ignore_warning
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.execution.sequences import SEQUENCE_STEPS, ControlInputs
from netconv.runtime.execution.values import Item
from netconv.runtime.plan.plan import Block, ControlStep

Scope = Mapping[str, Item]


class Execution:
    """One run of a plan. In its methods, `iterations` says which iteration each enclosing loop is in."""

    def __init__(
        self,
        runner: SegmentRunner,
        copier: Copier,
        random_key: Callable[[Shape], Array],
        on_warning: OnWarning = ignore_warning,
        prefetch: Prefetch = None,
    ) -> None:
        self._runner = runner
        self._copier = copier
        self._random_key = random_key
        self._on_warning = on_warning
        self._prefetch = prefetch
        self.launchers = Counter[Launcher]()  # how often each has run
        self.controls: dict[ControlStep, None] = {}  # those that have run, in order

    def run(self, main: Block, given: Scope) -> list[Item]:
        """Returns the main block's outputs. `given` has the inputs, and the plan's constants."""
        results = self._run_block(main, dict(given), ())
        if self._prefetch:  # it is still set only if no segment has run
            self._prefetch()
        self._on_warning = ignore_warning  # the engine keeps this execution, which must not refer back to it
        return results

    def _run_block(self, block: Block, scope: MutableMapping[str, Item], iterations: Shape) -> list[Item]:
        for step in block.steps:
            if isinstance(step, ControlStep):
                scope.update(self.run_control(step, scope, iterations))
            else:
                scope.update(self.run_segment(step, scope, iterations))
        return [scope[name] for name in block.outputs]

    def run_segment(self, segment: int, scope: Scope, iterations: Shape) -> Scope:
        run = self._runner.prepare(segment, scope, partial(self._random_key, iterations))
        self.launchers[run.launcher] += 1
        run.run(self._on_warning, self._prefetch)
        self._prefetch = None  # the first segment has called it
        return run.outputs

    def run_control(self, step: ControlStep, scope: MutableMapping[str, Item], iterations: Shape) -> Scope:
        self.controls.setdefault(step)
        given = ControlInputs([scope[name] if name else None for name in step.inputs], step.attributes, self._copier)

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
