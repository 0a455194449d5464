"""A kernel that the driver does not take gives way to the next."""

import math

import pytest

import netconv
from netconv.base.errors import DeviceError, NetconvError
from netconv.kernels.core import launch
from netconv.kernels.gemm.product_local import LocalConv
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution import building
from tests.support.gpus import pose_as
from tests.support.graphs import assert_agrees, convert, make_model, plan_facts, random_feeds

SOURCE = make_model(
    "(float[4,32,40,40] x) => (float[N,C,H,W] y)", "c = Conv<strides=[2,2]>(x, w) y = Relu(c)", w=(128, 32, 3, 3)
)
FEEDS = random_feeds(SOURCE)


@pytest.fixture(autouse=True)
def _gpu(monkeypatch):
    pose_as("AMD RX 580", find_device(), monkeypatch)


def session(**options):
    return netconv.Session(convert(SOURCE), kernel_family="gpu", **options)


def layer_of(running):
    return plan_facts(running, FEEDS).schedule.layers[0]


def break_builds(monkeypatch, *templates):
    render = launch.render
    monkeypatch.setattr(
        launch,
        "render",
        lambda name, *rest, **context: render(name, *rest, **context) + "\n#error no such luck" * (name in templates),
    )


def test_a_variant_that_fails_to_build(monkeypatch, caplog):
    assert layer_of(session()).kernel.startswith("conv_local")
    break_builds(monkeypatch, "product_local")
    running = session()
    assert_agrees(running, SOURCE, FEEDS)
    assert layer_of(running).kernel.startswith("conv_registers")
    for text in (caplog.text, layer_of(running).reason):
        assert "conv_local failed to build" in text
        assert "no such luck" in text


def test_a_variant_that_fails_to_launch(monkeypatch, caplog):
    enqueue = cl.enqueue_nd_range_kernel

    def refuse(queue, kernel, global_size, local_size):
        return enqueue(queue, kernel, global_size, (7, 7, 7) if kernel.function_name == "product_local" else local_size)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", refuse)
    monkeypatch.setattr(LocalConv, "blocks", [(32, 32), (32, 32, 4)])  # each is built and tried in turn
    running = session()
    assert_agrees(running, SOURCE, FEEDS)
    assert layer_of(running).kernel.startswith("conv_registers")
    assert "failed to launch" in caplog.text


def test_a_forced_kernel_never_gives_way(monkeypatch):
    break_builds(monkeypatch, "product_local")
    with pytest.raises(DeviceError, match="Layer 'c': conv_local failed to build"):
        session(kernels={"c": "conv_local"}).run(FEEDS)


def test_the_last_kernel_failing_is_a_device_fault(monkeypatch):
    break_builds(monkeypatch, "product_local", "product_registers", "conv_plain")
    with pytest.raises(DeviceError, match="Layer 'c': conv_plain failed to build"):
        session().run(FEEDS)


@pytest.mark.parametrize("most", [64, 24])
def test_a_built_kernel_s_own_limit_is_kept(most, monkeypatch):
    assert math.prod(layer_of(session()).launches[0].local_size) > most
    monkeypatch.setattr(building, "largest_group", lambda kernel, device: most)
    running = session()
    assert_agrees(running, SOURCE, FEEDS)
    assert all(math.prod(each.local_size) <= most for each in layer_of(running).launches)
    assert f"at most {most} work-items" in layer_of(running).reason


def test_a_local_size_picks_a_kernel_that_takes_it():
    running = session(local_sizes={"c": (8, 8, 1)})
    assert_agrees(running, SOURCE, FEEDS)
    assert layer_of(running).launches[0].local_size == (8, 8, 1)
    with pytest.raises(NetconvError, match="takes only 64,1,1 or 128,1,1 or 256,1,1"):
        session(kernels={"c": "conv_local"}, local_sizes={"c": (8, 8, 1)}).run(FEEDS)
