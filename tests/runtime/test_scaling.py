"""Models of many Concats, or of one wide Concat, give the right values for work in proportion to their size."""

import linecache
import sys

import pytest

import netconv
from netconv.runtime.plan.memory import LiveRange, plan_memory
from tests.support.concat_models import SHAPES, chain, fan
from tests.support.graphs import checked, convert, make_model, random_feeds

NOT_IN_PLACE = {"disable_pass": ["concat-in-place"]}


def lines_run(function):
    """A measure of work that, unlike time, is the same on every machine."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def assert_linear(work, step):
    """Equal steps in size add equal work. Unlike a ratio, that shows a quadratic term while it is still small."""
    small, medium, large = (work(step * multiple) for multiple in (1, 2, 3))
    assert large - medium < 1.02 * (medium - small)


@pytest.mark.parametrize("options", [{}, NOT_IN_PLACE], ids=["in place", "copied"])
@pytest.mark.parametrize("shape", SHAPES)
def test_values(shape, options):
    checked(SHAPES[shape](24), **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_converting_takes_linear_work(shape):
    convert(SHAPES[shape](4))
    assert_linear(lambda nodes: lines_run(lambda: convert(SHAPES[shape](nodes))), 60)


@pytest.mark.parametrize(
    ("tail", "rule"),
    [
        ("c = Concat<axis=1>({}) y = Mul(c, scale)", "fold-bn"),
        ("c = Concat<axis=1>({}) y = Add(c, residual)", "move-before-concat"),
        ("y = Sum({})", "merge-branches"),
    ],
)
def test_rewriting_many_convolutions_at_once_takes_linear_work(tail, rule):
    def work(count):
        body = " ".join(f"a{n} = Conv(x, w{n})" for n in range(count))
        body += " " + tail.format(", ".join(f"a{n}" for n in range(count)))
        weights = {f"w{n}": (2, 2, 1, 1) for n in range(count)}
        source = make_model(f"(float[1,2,4,4] x, float[1,{2 * count},4,4] residual) => (y)", body, scale=2.0, **weights)
        assert netconv.convert(source).layers_rewritten_by(rule)
        return lines_run(lambda: netconv.convert(source))

    assert_linear(work, 25)


@pytest.mark.parametrize(
    ("build", "options", "precision"),
    [(chain, {}, "fp32"), (chain, {}, "fp16"), pytest.param(fan, NOT_IN_PLACE, "fp32", marks=pytest.mark.slow)],
)
def test_planning_takes_linear_work(build, options, precision):
    def work(nodes):
        model, feeds = convert(build(nodes), **options), random_feeds(build(nodes))
        netconv.Session(model, precision=precision).run(feeds)  # builds the programs
        return lines_run(lambda: netconv.Session(model, precision=precision).run(feeds))

    assert_linear(work, 64)


def test_a_kernel_object_leaves_no_module_behind():
    feeds = random_feeds(fan(2))
    netconv.Session(convert(fan(20))).run(feeds)
    model, before = convert(fan(300)), len(linecache.cache)
    netconv.Session(model).run(feeds)
    assert len(linecache.cache) - before < 10


@pytest.mark.parametrize("kinds", [1, 7])
def test_thousands_of_live_tensors_are_packed_tightly(kinds):
    def planned(count):
        needs, sizes = [LiveRange(128 * (1 + i % kinds), i, count + i) for i in range(count)], []
        work = lines_run(lambda: sizes.extend(plan_memory(needs, 2**30, 128)[1]))
        assert sizes == [sum(need.size for need in needs)]
        return work

    assert planned(3000) < 20 * planned(300)
