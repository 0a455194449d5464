"""Runs the passes. Alone, it owns the disable lists, the escape check and the decision log."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.inference import infer_node, infer_types
from netconv.model.records import Decision, Outcome
from netconv.model.types import static_shape
from netconv.passes.base import Partial, Pass, Refusal, Rewrite, Stage

_MOST_ROUNDS = 100  # real models take a few, and passes that undo each other would never end


@dataclass(frozen=True)
class PassChoice:
    enabled: Collection[str]
    untouched: Collection[str] = ()  # layers that no pass may change
    disabled_layers: Mapping[str, Collection[str]] = field(default_factory=dict)  # by pass


def run_passes(model: Model, choice: PassChoice, passes: Sequence[Pass]) -> None:
    driver = _Driver(model, choice)
    for stage in Stage:
        staged = [each for each in passes if each.stage == stage and each.name in choice.enabled]
        if stage == Stage.CLEAN:
            # Constants fold forwards; dead layers fall backwards.
            for _ in range(_MOST_ROUNDS):
                if not driver.walk(staged, model.graph.nodes) | driver.walk(staged, model.graph.nodes[::-1]):
                    break
                infer_types(model)
        elif driver.walk(staged, model.graph.nodes) and stage == Stage.FOLD:
            infer_types(model)
    switched_off = [each for each in passes if each.default and each.name not in choice.enabled]
    model.decisions += [Decision(each.name, (), "disabled", "the pass is off") for each in switched_off]
    model.decisions += driver.decisions()


def _has_open_size(node: gs.Node) -> bool:
    return any(static_shape(tensor.shape) is None for tensor in node.outputs)


class _Driver:
    def __init__(self, model: Model, choice: PassChoice) -> None:
        self._model = model
        self._choice = choice
        self._applied: list[Decision] = []
        self._not_applied: dict[tuple[str, str], Decision] = {}

    def decisions(self) -> list[Decision]:
        """Rewrites in the order that they were applied, then the last word on each that was not."""
        return [*self._applied, *self._not_applied.values()]

    def walk(self, passes: Sequence[Pass], nodes: Iterable[gs.Node]) -> bool:
        """Offers each node to each pass. Returns whether anything changed."""
        applied_before = len(self._applied)
        for node in list(nodes):
            for each in passes:
                if not node.outputs:
                    break
                if each.stage == Stage.CLEAN and len(self._applied) > applied_before and _has_open_size(node):
                    infer_node(self._model, node)  # an input may have become known
                try:
                    self._offer(each, node)
                except (NetconvError, MemoryError):
                    raise
                except Exception as error:  # it may be another package's
                    problem = f"The pass {each.name} failed on layer {node.name!r}: {error!r}."
                    raise NetconvError(f"{problem} Leave it out with --disable-pass {each.name}.") from error
        self._model.tidy()
        return len(self._applied) > applied_before

    def _offer(self, rule: Pass, node: gs.Node) -> None:
        self._not_applied.pop((rule.name, node.name), None)
        match = rule.match(self._model, node)
        if match is None:
            return
        if isinstance(match, Partial):
            switches = {key: self._switch(rule, layers) for key, layers in match.parts.items()}
            match = match.build({key: switch for key, switch in switches.items() if switch})
        outcome, reason = self._judge(rule, match)
        decision = Decision(rule.name, tuple(layer.name for layer in match.layers), outcome, reason)
        if isinstance(match, Rewrite) and outcome == "applied":
            match.apply()
            self._applied.append(decision)
        else:
            self._not_applied[rule.name, node.name] = decision

    def _switch(self, rule: Pass, layers: Iterable[gs.Node]) -> str | None:
        """The option that keeps the pass away from one of these layers, if any does."""
        if not self._choice.untouched and not self._choice.disabled_layers.get(rule.name):
            return None
        for layer in layers:
            for name in self._model.source_names(layer):
                if name in self._choice.untouched:
                    return f"--disable-fusing selects {name!r}"
                if name in self._choice.disabled_layers.get(rule.name, ()):
                    return f"--disable-pass {rule.name} selects {name!r}"
        return None

    def _judge(self, rule: Pass, match: Rewrite | Refusal) -> tuple[Outcome, str]:
        if switch := self._switch(rule, match.layers):
            return "disabled", switch
        if isinstance(match, Refusal):
            return "declined", match.reason
        for tensor in match.vanishing:
            if escape := self._model.escape(tensor, match.layers):
                return "declined", escape
        return "applied", match.reason
