"""Measures what each fusion, in-place concat and `merge-separable` candidate gains or loses on the device.

One rewrite changes a model's time by far less than that time varies. So only the layers around it are
timed, alternately with it and without it, and rewrites whose surroundings do not meet share a trial.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.records import Decision
from netconv.ir.types import Array
from netconv.passes.fold.merge_separable import MERGE_SEPARABLE
from netconv.passes.registry import changes_graph
from netconv.runtime.compiler.rebatching import rebatched
from netconv.runtime.inspection import profiling
from netconv.runtime.inspection.inspector import Inspector
from netconv.runtime.inspection.replay import Replay
from netconv.workflows.benchmark.rounds import launch_times
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.conversion.pass_choice import switch_for
from netconv.workflows.conversion.workflow import reconvert, recorded_options, regroup

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 0.4
_STANDARD_ERRORS = 3
_PLACEMENT_NOISE = 0.05  # two plans of the same work differ by about this, as their buffers lie elsewhere
_WORTH_A_FLAG = 0.003  # of the model's time


@dataclass(frozen=True)
class Effect:
    rewrite: Decision
    on_ms: float | None = None  # of the layers around it; None if the budget ran out first
    gain_ms: float = 0.0
    noise_ms: float = 0.0

    @property
    def verdict(self) -> Literal["gain", "loss", "unclear", "unmeasured"]:
        if self.on_ms is None:
            return "unmeasured"
        return "unclear" if abs(self.gain_ms) <= self.noise_ms else "gain" if self.gain_ms > 0 else "loss"


@dataclass(frozen=True)
class Advice:
    effects: list[Effect]
    options: ConvertOptions  # the recorded ones, with the changes that clearly matter
    changes: list[Effect]


def measure_rewrites(
    inspector: Inspector, inputs: Mapping[str, Array], has_time: Callable[[], bool], on_trial: Callable[[], object]
) -> Advice:
    model = regroup(inspector.model, [])
    baseline = _replay(inspector, model, inputs, shares_weights=True)
    merges = _measure_merges(inspector, inputs) if has_time() else []
    marks = [decision for decision in model.decisions if decision.outcome == "applied" and not changes_graph(decision)]
    outer = {name for node in model.graph.nodes for name in (node.name, model.source_layer(node))}
    marks = [mark for mark in marks if mark.layers[-1] in outer]  # a branch is timed only as a whole
    surroundings = _surroundings(model, marks)
    effects = {mark: Effect(mark) for mark in marks}
    trials = _disjoint_sets(marks[::-1], surroundings)  # concats come last, and matter most
    for trial in trials:
        if not has_time():
            break
        on_trial()
        without = _replay(
            inspector, regroup(inspector.model, list(map(switch_for, trial))), inputs, shares_weights=True
        )
        effects |= {
            effect.rewrite: effect for effect in _effects(baseline, without, {m: surroundings[m] for m in trial})
        }
    return _advise(inspector, inputs, baseline, [*merges, *effects.values()])


def _replay(inspector: Inspector, model: Model, inputs: Mapping[str, Array], *, shares_weights: bool = False) -> Replay:
    """Runs another conversion. It is untuned, since only one side's kernels could have been tuned."""
    model = rebatched(model, {name: array.shape for name, array in inputs.items()})
    sibling = inspector.for_model(model, shares_weights=shares_weights)
    sibling.run(inputs)
    return sibling.replay(inputs)


def _surroundings(model: Model, marks: Sequence[Decision]) -> dict[Decision, set[str]]:
    """Finds the layers that a rewrite affects: its group and, for a concat, those that write or read it."""
    nodes, found = {model.source_layer(node): node for node in model.graph.nodes}, {}
    nodes |= {node.name: node for node in model.graph.nodes}
    for mark in marks:
        near = [node := nodes[mark.layers[-1]]]
        if node.name in model.placement.copied:
            near += [*(writer for tensor in node.inputs for writer in tensor.inputs), *node.outputs[0].outputs]
        found[mark] = {member.name for neighbour in near for member in model.group(neighbour)}
    return found


def _disjoint_sets(marks: Sequence[Decision], surroundings: Mapping[Decision, set[str]]) -> Iterator[list[Decision]]:
    while marks:
        trial, later, taken = [], [], set[str]()
        for mark in marks:
            if taken.isdisjoint(surroundings[mark]):
                trial.append(mark)
                taken |= surroundings[mark]
            else:
                later.append(mark)
        yield trial
        marks = later


def _difference(on: Array, off: Array) -> tuple[float, float]:
    """Returns the median of what `on` saves in each round, and the bound within which that may be chance."""
    savings = off - on
    gain = float(np.median(savings))
    standard_error = 1.86 * np.median(np.abs(savings - gain)) / np.sqrt(len(savings))  # of a median, from its MAD
    return gain, float(_STANDARD_ERRORS * standard_error)


def _effects(on: Replay, off: Replay, surroundings: Mapping[Decision, Collection[str]]) -> list[Effect]:
    timed, effects = list(zip((on, off), launch_times(on, off, _TRIAL_SECONDS), strict=True)), []
    for rewrite, names in surroundings.items():
        with_it, without = (
            times[:, np.array([not set(task.layer.names).isdisjoint(names) for task in replay.tasks], bool)].sum(axis=1)
            for replay, times in timed
        )
        gain, noise = _difference(with_it, without)
        on_ms = float(np.median(with_it))
        effects.append(Effect(rewrite, on_ms, gain, noise + _PLACEMENT_NOISE * on_ms))
    return effects


def _measure_merges(inspector: Inspector, inputs: Mapping[str, Array]) -> list[Effect]:
    """Measures `merge-separable`. It changes weights, so both sides are converted from the source."""
    model, options = inspector.model, recorded_options(inspector.model)
    has_merged = any(decision.pass_name == MERGE_SEPARABLE.name for decision in model.decisions)
    if not has_merged and not any(MERGE_SEPARABLE.match(model, node) for node in model.graph.nodes):
        return []
    try:
        source = recorded_source(model)
        on = reconvert(source, _with_merges(options, enabled=True, exceptions=[]))
    except NetconvError as error:
        log.warning(f"{MERGE_SEPARABLE.name} is not measured. {error}")
        return []
    off = reconvert(source, _with_merges(options, enabled=False, exceptions=[]))
    merges = [
        decision
        for decision in on.decisions
        if (decision.pass_name, decision.outcome) == (MERGE_SEPARABLE.name, "applied")
    ]
    return _effects(
        _replay(inspector, on, inputs), _replay(inspector, off, inputs), {merge: merge.layers for merge in merges}
    )


def _with_merges(options: ConvertOptions, *, enabled: bool, exceptions: Sequence[str]) -> ConvertOptions:
    name = MERGE_SEPARABLE.name
    switches = [switch for switch in options.disable_pass if switch.partition("=")[0] != name]
    wanted = [enabled_name for enabled_name in options.enable_pass if enabled_name != name]
    if enabled:
        wanted.append(name)
        switches += exceptions
    else:
        switches.append(name)
    return options.model_copy(update={"enable_pass": wanted, "disable_pass": switches})


def _advise(inspector: Inspector, inputs: Mapping[str, Array], baseline: Replay, effects: list[Effect]) -> Advice:
    options = recorded = recorded_options(inspector.model)
    applied = {switch_for(decision) for decision in inspector.model.decisions if decision.outcome == "applied"}
    least = _WORTH_A_FLAG * sum(launch.device_ms for launch in profiling.time_launches(baseline))
    changes = [
        effect
        for effect in effects
        if effect.verdict == ("loss" if switch_for(effect.rewrite) in applied else "gain")
        and abs(effect.gain_ms) >= least
    ]
    merges = [effect for effect in effects if effect.rewrite.pass_name == MERGE_SEPARABLE.name]
    if any(merge in changes for merge in merges):
        unwanted = [
            switch_for(merge.rewrite)
            for merge in merges
            if (switch_for(merge.rewrite) in applied) == (merge in changes)
        ]
        options = _with_merges(options, enabled=len(unwanted) < len(merges), exceptions=unwanted)
    switches = [switch_for(change.rewrite) for change in changes if change not in merges]
    options = options.extended_by(ConvertOptions(disable_pass=switches))
    if not changes:
        return Advice(effects, recorded, [])
    # The changes were measured apart, and picked from many. Together, the whole model has to show them.
    if any(merge in changes for merge in merges):
        changed = _replay(inspector, reconvert(recorded_source(inspector.model), options), inputs)
    else:
        changed = _replay(inspector, regroup(inspector.model, switches), inputs, shares_weights=True)
    gain, noise = _difference(*(times.sum(axis=1) for times in launch_times(changed, baseline, _TRIAL_SECONDS)))
    return Advice(effects, options, changes) if gain > noise else Advice(effects, recorded, [])
