"""A session's own plan is data too, which `--round-trip-plans` relies on."""

from dataclasses import replace

import pytest

import netconv
from netconv.runtime.device.devices import find_device
from netconv.runtime.execution.standalone import StandalonePlan
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.plan.specialization import PackedConstant
from tests.support import round_trips
from tests.support.graphs import convert, make_model, random_feeds


def plan_after(model, *feeds, **options):
    session = netconv.Session(convert(model), **options)
    for each in feeds:
        session.run(each)
    with inspecting(session) as inspector:
        return inspector.plan()


def test_a_size_without_a_specialization_is_refused():
    model = make_model("(float[N,4] x) => (y)", "y = Neg(x)")
    standalone = StandalonePlan(plan_after(model, random_feeds(model, N=3)), find_device())
    with pytest.raises(netconv.NetconvError, match=r"not compiled for 'x' as \[5, 4\]"):
        standalone.run(random_feeds(model, N=5))


@pytest.mark.parametrize("repeat", [round_trips.repeat, round_trips.repeat_in_c])
def test_the_round_trip_check_sees_a_changed_constant(repeat):
    model = make_model("(float[2,4] x) => (y)", "y = MatMul(x, w)", w=(4, 4))
    feeds = random_feeds(model)
    standalone = StandalonePlan(plan := plan_after(model, feeds), find_device())
    run = round_trips.Run(standalone.executor, feeds, standalone.run(feeds), {})
    repeat(run)
    (specialization,) = plan.segments[0].specializations
    buffers = [
        b._replace(constant=PackedConstant(-b.constant.array)) if b.constant else b for b in specialization.buffers
    ]
    segment = plan.segments[0]._replace(specializations=(replace(specialization, buffers=tuple(buffers)),))
    with pytest.raises(AssertionError, match="other bits"):
        repeat(replace(run, executor=StandalonePlan(replace(plan, segments=(segment,)), find_device()).executor))
