"""Fits the constants of kernels/core/cpu_costs.py to this machine, and tells how much their choices lose.

python -m benchmarks.cost_model [NETWORK[:BATCH]...]

Each network runs fused and unfused, with the estimated best kernels and with others. Layers are timed inside their
network, so that they find the caches as they usually do. The held-out networks take no part.
"""

import dataclasses
import random
import sys
from collections import defaultdict
from operator import ne
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

import netconv
from netconv.cli.output import print_markdown
from netconv.kernels.core.cpu_costs import CpuCosts
from netconv.kernels.core.fused_convs import FusedConvs
from netconv.kernels.core.problems import Conv, Problem
from netconv.runtime.compiler.selection import Candidate, KernelSelector
from netconv.runtime.compiler.tuning_cache import TunedConfig, problem_key
from netconv.runtime.inspection.inspector import inspecting
from netconv.workflows.benchmark.profile import task_times
from tests.support.public_models import model_path
from tests.support.small_networks import FITTED

NETWORKS = (*FITTED, "mobilenet_v2", "resnet18", "resnet50", "vgg16", "alexnet:8", "resnet18:8", "googlenet:8")
# The passes to disable, and the number of draws of other kernels. Every group that is left runs as one kernel.
FORMS = (
    ((), 3),
    (("fuse-separable", "fuse-excitation"), 1),
    (("fuse-expansion",), 0),
    (("fuse-separable", "fuse-excitation", "fuse-expansion"), 2),
)
WORTH_TRYING = 1.3  # times the best estimate
ROUNDS = 15
ABSOLUTE_WEIGHT = 0.5  # of a layer's time, against the differences between its kernels
PULL = 0.3  # of each constant to its present value, which holds those that the times do not decide


class Measured(NamedTuple):
    problem: Problem
    kernel: Candidate
    ms: float
    share: float  # of its network's time


def is_fitted(problem):
    """Layers on a single pixel only wait for their weights, whatever their tile."""
    return isinstance(problem, Conv | FusedConvs) and np.prod(problem.output.shape[:-1]) > 1


def trials(inspector, inputs, draws, tried, generator):
    """Yields a replay with the best estimates, and then some in which each layer has a kernel not yet tried."""
    target = dataclasses.replace(inspector.selector.target, cpu_costs=CpuCosts(launch=1e9))
    inspector = inspector.with_selector(dataclasses.replace(inspector.selector, target=target))
    yield (best := inspector.replay(inputs))
    tasks = {problem_key(task.problem, target): task for task in best.schedule.tasks if is_fitted(task.problem)}
    for _ in range(draws):
        tuned = {}
        for key, task in tasks.items():
            first, *others = task.choice.ranked
            others = [each for each in others if 0 < each.cost < WORTH_TRYING * first.cost]
            if others := [each for each in others if (key, each.name) not in tried]:
                other = generator.choices(others, [(first.cost / each.cost) ** 12 for each in others])[0]
                tried.add((key, other.name))
                tuned[key] = TunedConfig(other.name, version=other.variant.version)
        yield inspector.with_tuned(tuned).replay(inputs)


def build(network):
    name, _, batch = network.partition(":")
    inputs = {"x": np.random.default_rng(0).standard_normal((int(batch or 1), 3, 224, 224), np.float32)}
    tried, generator, replays = set(), random.Random(0), []
    for disabled, draws in FORMS:
        session = netconv.Session(netconv.convert(model_path(name), disable_pass=disabled), use_tuning=False)
        with inspecting(session) as inspector:
            replays += trials(inspector, inputs, draws, tried, generator)
            target = inspector.selector.target
    return replays, target


def measure(replays, target):
    """Returns a list of the kernels' times for each distinct problem. The replays take turns."""
    times, tasks = defaultdict(list), {}
    for _ in range(ROUNDS):
        for replay in replays:
            medians = task_times(replay, 3)
            for task in replay.schedule.tasks:
                tasks[id(task)] = task
                times[id(task)].append(medians[id(task)][:, 0].sum())
    ms = {key: float(np.quantile(each, 0.3)) for key, each in times.items()}
    whole = sum(ms[id(task)] for task in replays[0].schedule.tasks)
    grouped = defaultdict(lambda: defaultdict(list))
    for key, task in tasks.items():
        if is_fitted(task.problem):
            grouped[problem_key(task.problem, target)][task.choice.candidate.name].append((task, ms[key]))

    def merged(entries):
        (task, _), mean = entries[0], np.mean([each for _, each in entries])
        return Measured(task.problem, task.choice.candidate, mean, mean / whole)

    return [list(map(merged, kernels.values())) for kernels in grouped.values()]


def estimates(layer, target):
    """The cycles of each measured kernel on all cores, with its launch and the traffic of its input and output."""
    problem, costs = layer[0].problem, target.cpu_costs
    by_variant = {variant: variant.costs(problem, target) for variant in {each.kernel.variant for each in layer}}
    moved = (view.size for view in problem.stored_views() if not view.is_constant and 0 not in view.strides[-2:])
    common = costs.launch * target.cores + costs.element * sum(moved) / 2
    return np.array([estimate(by_variant[each.kernel.variant], each.kernel.tile) + common for each in layer])


def estimate(costs, tile):
    """A fused kernel offers only tiles that differ from its best in one part. The nearest stands for any other."""
    return costs.get(tile) or costs[min(costs, key=lambda other: (sum(map(ne, other, tile)), costs[other]))]


def fit(layers, target):
    present = np.array(dataclasses.astuple(target.cpu_costs))

    def residuals(logs):
        trial = dataclasses.replace(target, cpu_costs=CpuCosts(*present * np.exp(logs)))
        errors = [np.log(estimates(layer, trial) / [each.ms for each in layer]) for layer in layers]
        means = np.array([each.mean() for each in errors])
        differences = [each - each.mean() for each in errors]
        return np.concatenate([*differences, ABSOLUTE_WEIGHT * (means - np.median(means)), PULL * logs])

    found = least_squares(residuals, np.zeros(len(present)), loss="soft_l1", f_scale=0.05, max_nfev=12)
    return CpuCosts(*(float(f"{value:.2g}") for value in present * np.exp(found.x)))


def tile_loss(layers, target):
    """The time of the kernels that the estimates choose among the measured ones, over that of the fastest."""
    chosen = sum(layer[np.argmin(estimates(layer, target))].share for layer in layers)
    return chosen / sum(min(each.share for each in layer) for layer in layers)


def fusion_loss(networks, target):
    """The time of the groups as the estimates would run them, whole or split, over that of the faster way."""
    chosen = fastest = 0
    for layers in networks:
        shares = {problem_key(layer[0].problem, target): min(each.share for each in layer) for layer in layers}

        def share(parts, shares=shares):
            return shares.get(problem_key(FusedConvs.of(*parts) if parts[1:] else parts[0], target), np.inf)

        for group in (layer[0].problem for layer in layers if isinstance(layer[0].problem, FusedConvs)):
            whole = share(group.parts)
            split = min(share(group.parts[:cut]) + share(group.parts[cut:]) for cut in range(1, len(group.parts)))
            if np.isfinite(split):
                chosen += split if KernelSelector(target).fusion_obstacle(group, []) else whole
                fastest += min(whole, split)
    return chosen / fastest if fastest else 1


def report(networks, target):
    layers = [layer for network in networks for layer in network]
    targets = target, dataclasses.replace(target, cpu_costs=fit(layers, target))
    before, after = (dataclasses.asdict(each.cpu_costs) for each in targets)
    rows = [[name, f"{before[name]:g}", f"{after[name]:g}"] for name in before]
    rows.append(["time over the fastest kernels'", *(f"{tile_loss(layers, each):.3f}" for each in targets)])
    rows.append(["time over the fastest fusions'", *(f"{fusion_loss(networks, each):.3f}" for each in targets)])
    print(f"{sum(map(len, layers))} kernels on {len(layers)} layers")
    print_markdown(["constant", "present>", "fitted>"], rows)


def main():
    networks = []
    for name in sys.argv[1:] or NETWORKS:
        replays, target = build(name)
        networks.append(measure(replays, target))
    report(networks, target)


if __name__ == "__main__":
    main()
