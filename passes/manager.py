"""The pass manager. It runs the passes, applies the switches, checks that no removed value is read, and logs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from netconv.base.errors import NetconvError
from netconv.ir.bodies import opened_bodies
from netconv.ir.graph import Model
from netconv.ir.inference import infer_node, infer_types
from netconv.ir.node import Node, Tensor
from netconv.ir.operation import subgraphs_in
from netconv.ir.patch import Patch, removed_layers, vanishing
from netconv.ir.patching import Application
from netconv.ir.records import Decision, Outcome
from netconv.ir.types import static_shape
from netconv.passes.base import Partial, Pass, PassContext, PassOptions, Refusal, Rewrite, Stage
from netconv.passes.numerics.calibration import Calibration

_MOST_ROUNDS = 100  # real models take a few, and passes that undo each other would never end


@dataclass(frozen=True)
class PassChoice:
    """Which passes run, with which options, and which layers they leave alone."""

    enabled: Collection[str]
    untouched: Collection[str] = ()  # layers that no pass may change
    disabled_layers: Mapping[str, Collection[str]] = field(default_factory=dict)  # by pass
    options: PassOptions = field(default_factory=PassOptions)


# It gets the float model and the rewrites that have made it.
Calibrate = Callable[[Model, tuple[Decision, ...]], Calibration]


def run_passes(model: Model, choice: PassChoice, passes: Sequence[Pass], calibrate: Calibrate | None = None) -> None:
    manager = _PassManager(choice)
    context = PassContext(model, choice.options)
    model.names.reserve(model.known)  # so that no new tensor takes the name of one that a pass has removed

    def of(stage: Stage) -> list[Pass]:
        return [rule for rule in passes if rule.stage == stage and rule.name in choice.enabled]

    manager.clean(context, of(Stage.CLEAN))
    manager.fold(context, of(Stage.FOLD))
    if calibrate:
        applied = tuple(decision for decision in manager.decisions() if decision.outcome == "applied")
        context = replace(context, calibration=calibrate(model, applied))
    manager.fold(context, of(Stage.ROUND))
    manager.clean(context, of(Stage.MOVE))
    manager.fold(context, of(Stage.CARRY))
    manager.fold(context, of(Stage.STORE))
    manager.fuse(context, [of(Stage.PATTERN), of(Stage.FUSE), of(Stage.FEED)])
    manager.walk(context, of(Stage.PLACE), model.graph.nodes)
    switched_off = [rule for rule in passes if rule.default and rule.name not in choice.enabled]
    model.decisions += [Decision(rule.name, (), "disabled", "the pass is off") for rule in switched_off]
    model.decisions += manager.decisions()


class _PassManager:
    def __init__(self, choice: PassChoice) -> None:
        self._choice = choice
        self._applied: list[Decision] = []
        self._enclosing: list[Node] = []  # the layers whose bodies are open
        self._not_applied: dict[tuple[str, str], Decision] = {}

    def decisions(self) -> list[Decision]:
        """Lists the rewrites in the order that they were applied, then the latest decision on each that was not."""
        return [*self._applied, *self._not_applied.values()]

    def clean(self, context: PassContext, passes: Sequence[Pass]) -> None:
        model = context.model
        for _ in range(_MOST_ROUNDS if passes else 0):
            applied_before = len(self._applied)
            self.walk(context, passes, model.graph.nodes)  # a folded constant lets later layers fold
            self._in_bodies(context, lambda body: self.clean(body, passes))
            if len(self._applied) == applied_before:
                return
            self.walk(context, passes, model.graph.nodes[::-1])  # a dropped layer leaves earlier ones unread
            infer_types(model)

    def fold(self, context: PassContext, passes: Sequence[Pass]) -> None:
        model = context.model
        applied_before = len(self._applied)
        nodes = list(model.graph.nodes)
        self.walk(context, passes, nodes)
        self._forget_refusals(passes, [node for node in nodes if not node.outputs])
        if passes:
            self._in_bodies(context, lambda body: self.fold(body, passes))
        if len(self._applied) > applied_before:
            infer_types(model)

    def fuse(self, context: PassContext, stages: Sequence[Sequence[Pass]]) -> None:
        model = context.model
        self._in_bodies(context, lambda body: self.fuse(body, stages))
        for passes in stages:
            self.walk(context, passes, model.graph.nodes)

    def walk(self, context: PassContext, passes: Sequence[Pass], nodes: Iterable[Node]) -> None:
        """Offers each node to each pass."""
        model = context.model
        applied_before = len(self._applied)
        for node in list(nodes) if passes else ():
            if passes[0].stage == Stage.CLEAN and len(self._applied) > applied_before and _has_open_size(node):
                infer_node(model, node)  # an input may have become known
            for rule in passes:
                if not node.outputs:
                    break
                try:
                    self._offer(context, rule, node)
                except MemoryError:
                    raise
                except Exception as error:  # the pass may come from another package
                    reason = error if isinstance(error, NetconvError) else f"{error!r}."
                    problem = f"The pass {rule.name} failed on layer {node.name!r}: {reason}"
                    raise NetconvError(f"{problem} Leave it out with --disable-pass {rule.name}.") from error
        model.tidy()

    def _forget_refusals(self, passes: Sequence[Pass], removed: Iterable[Node]) -> None:
        """That one pass has declined a layer no longer matters once another has removed it."""
        for key in ((rule.name, node.name) for node in removed for rule in passes):
            if key in self._not_applied and self._not_applied[key].outcome == "declined":
                del self._not_applied[key]

    def _in_bodies(self, context: PassContext, run: Callable[[PassContext], None]) -> None:
        model = context.model
        for node in model.graph.nodes:
            if subgraphs_in(node.attrs):
                self._enclosing.append(node)
                with opened_bodies(model, node) as bodies:
                    for body in bodies:
                        run(PassContext(body, context.options))
                self._enclosing.pop()

    def _offer(self, context: PassContext, rule: Pass, node: Node) -> None:
        model = context.model
        self._not_applied.pop((rule.name, node.name), None)
        match = rule.look_at(context, node)
        if match is None:
            return
        if isinstance(match, Partial):
            switches = {key: self._switch(model, rule, layers) for key, layers in match.parts.items()}
            match = match.build({key: switch for key, switch in switches.items() if switch})
        layers = tuple(dict.fromkeys(model.source_layer(layer) for layer in match.layers))
        outcome: Outcome
        if reason := self._switch(model, rule, match.layers):
            outcome = "disabled"
        elif isinstance(match, Refusal):
            outcome, reason = "declined", match.reason
        elif reason := _apply(model, match, folds=rule.stage in (Stage.FOLD, Stage.CARRY)):
            outcome = "declined"
        else:
            self._applied.append(Decision(rule.name, layers, "applied", match.reason))
            return
        self._not_applied[rule.name, node.name] = Decision(rule.name, layers, outcome, reason)

    def _switch(self, model: Model, rule: Pass, layers: Iterable[Node]) -> str | None:
        """Names the option that keeps the pass away from one of these layers, if any does."""
        if not self._choice.untouched and not self._choice.disabled_layers.get(rule.name):
            return None
        for layer in (*layers, *self._enclosing):
            for name in model.source_names(layer):
                if name in self._choice.untouched:
                    return f"--disable-fusing selects {name!r}"
                if name in self._choice.disabled_layers.get(rule.name, ()):
                    return f"--disable-pass {rule.name} selects {name!r}"
        return None


def _apply(model: Model, match: Patch | Rewrite, *, folds: bool) -> str | None:
    """Applies a match, or else returns why it cannot be applied."""
    gone: Sequence[Tensor]
    if isinstance(match, Patch):
        gone = vanishing(match)
        inside = set(removed_layers(match))
    else:
        gone = match.vanishing
        inside = set(match.layers)
    if escape := next(filter(None, (model.escape(tensor, inside) for tensor in gone)), None):
        return escape
    if isinstance(match, Rewrite):
        match.apply()
    elif (application := Application(model, match)).obstacle:
        return application.obstacle
    else:
        application.apply(folds=folds)
    return None


def _has_open_size(node: Node) -> bool:
    return any(static_shape(tensor.shape) is None for tensor in node.outputs)
