"""What GPU drivers do, and CPU drivers do not. Each is simulated on the default device."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import netconv
from netconv.base.errors import DeviceError
from netconv.kernels.core import launch
from netconv.kernels.core.target import target_for
from netconv.runtime.device import clock, programs
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution import allocation, building
from netconv.runtime.inspection import peaks
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.session import run_stream
from tests.support.gpus import GPUS, pose_as
from tests.support.graphs import assert_agrees, make_model, random_feeds, run_onnxruntime

PRODUCT = make_model("(float[N,256] x) => (float[N,256] y)", "a = MatMul(x, w) y = Relu(a)", w=(256, 256))


@pytest.fixture(autouse=True)
def _gpu(monkeypatch):
    pose_as("NVIDIA H100", find_device(), monkeypatch)


def session(model=PRODUCT):
    return netconv.Session(model, kernel_family="gpu", check_kernels=False)  # which would meet the faults first


@pytest.mark.parametrize(
    ("reported", "is_asked"), [(0, False), (cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT, True)]
)
def test_exact_division_is_asked_for_only_where_it_is_offered(reported, is_asked):
    options = programs.build_options("", SimpleNamespace(single_fp_config=reported | cl.device_fp_config.FMA))
    assert ("-cl-fp32-correctly-rounded-divide-sqrt" in options) == is_asked


@pytest.mark.parametrize("is_corrected", [True, False])
def test_division_that_is_a_few_steps_off(is_corrected, monkeypatch):
    monkeypatch.setitem(vars(find_device()), "description", replace(GPUS["Mali-G71"], divides_exactly=not is_corrected))
    render = launch.render

    def roughly(*arguments, **context):
        source = render(*arguments, **context).replace("((a) / (b))", "((a) / (b) * 0.9999998f)")
        return source.replace("sqrt(a)", "(sqrt(a) * 0.9999998f)")

    monkeypatch.setattr(launch, "render", roughly)
    body = "d = Div(x, s) f = Floor(d) r = Sqrt(x) g = Floor(r) q = QuantizeLinear(x, t) h = Cast<to=1>(q)"
    model = make_model("(float[N] x) => (float[N] f, float[N] g, float[N] h)", body, s=41.0, t=6.0)
    feeds = {"x": np.float32([*range(1500), np.inf])}
    ours, expected = session(model).run(feeds), run_onnxruntime(model, feeds)
    assert [np.array_equal(ours[name][:-1], expected[name][:-1]) for name in "fgh"] == [is_corrected] * 3
    assert np.isinf([ours["f"][-1], ours["g"][-1]]).all()


def test_the_peak_is_measured_with_the_work_groups_that_its_kernels_take(monkeypatch):
    monkeypatch.setattr(building, "largest_group", lambda kernel, device: 16)
    monkeypatch.setattr(peaks, "target_of", lambda device: target_for(GPUS["Mali-G71"], "gpu"))
    monkeypatch.setattr(peaks, "_STREAMED_BYTES", 1 << 16)
    assert min(peaks._bandwidths(find_device())) > 0


def test_a_binary_is_read_only_after_its_kernel_is_made(tmp_path, monkeypatch):
    """As on Mali, where the binary of a program without a kernel holds no machine code."""

    class Late(cl.Program):
        binaries = (b"not compiled",)

        def all_kernels(self):
            self.binaries = (b"compiled",)
            return super().all_kernels()

    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cl, "Program", Late)
    device, source = find_device(), "kernel void one(global int* y) { *y = 1; }"
    cache = programs.ProgramCache(device.context, device.handle, device.identity)
    cache.get(source)
    (stored,) = (tmp_path / "programs").iterdir()
    assert (stored.read_bytes()[32:], cache.binary(source)) == (b"compiled", b"compiled")


def run_out_of_memory(monkeypatch, times):
    """At launch, as on NVIDIA, which allocates a buffer when a kernel first needs it."""
    enqueue, failures = cl.enqueue_nd_range_kernel, []

    def launching(*arguments):
        if len(failures) < times:
            failures.append(arguments)
            raise cl.MemoryError(
                cl._cl._ErrorRecord("clEnqueueNDRangeKernel", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, "")
            )
        return enqueue(*arguments)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launching)
    return failures


def test_running_out_of_memory_drops_the_other_plans(monkeypatch, caplog):
    (running := session()).run(random_feeds(PRODUCT, N=1))
    run_out_of_memory(monkeypatch, 1)
    assert_agrees(running, PRODUCT, random_feeds(PRODUCT, N=500))
    with inspecting(running) as inspector:
        assert (len(inspector.plan().segments[0].specializations), inspector.selector.failures, caplog.text) == (
            1,
            {},
            "",
        )


def test_running_out_again_says_what_did_not_fit(monkeypatch):
    failures = run_out_of_memory(monkeypatch, 1000)
    with pytest.raises(DeviceError, match=r"needs 8 MiB.*smaller batch"):
        session().run(random_feeds(PRODUCT, N=4096))
    assert len(failures) == 2


def test_every_plan_counts_towards_what_fits(monkeypatch):
    monkeypatch.setattr(allocation, "_IN_USE", type(allocation._IN_USE)())
    monkeypatch.setattr(allocation, "_device_memory", lambda device: (12 << 20, 12 << 20))
    first, second = session(), session()
    first.run(random_feeds(PRODUCT, N=4096))
    first.run(random_feeds(PRODUCT, N=4000))  # only once its other plan has gone
    with pytest.raises(DeviceError, match="other plans and sessions hold 7 MiB"):
        second.run(random_feeds(PRODUCT, N=4096))
    del first
    assert_agrees(second, PRODUCT, random_feeds(PRODUCT, N=4096))


@pytest.mark.parametrize("nanoseconds", [1, 125 / 3, np.inf])
def test_a_clock_with_other_ticks_or_none(nanoseconds, monkeypatch, request):
    stamps, real = clock.stamps, clock.seconds_per_tick(find_device())
    monkeypatch.setattr(
        clock, "stamps", lambda event: [int(stamp * real * 1e9 / nanoseconds) for stamp in stamps(event)]
    )
    monkeypatch.setattr(clock, "_PAUSE", 0.3)
    clock.seconds_per_tick.cache_clear()
    request.addfinalizer(clock.seconds_per_tick.cache_clear)
    found = clock.seconds_per_tick(find_device())
    assert found is None if nanoseconds == np.inf else found == pytest.approx(nanoseconds * 1e-9, rel=0.25)
    layers = netconv.bench(PRODUCT, batch=64, iters=1, per_layer=True, kernel_family="gpu").layers
    assert layers[0].device_ms > 0


def test_copies_go_through_pinned_memory_so_that_reading_ahead_overlaps(monkeypatch):
    copy, mapping, pinned, pageable = cl.enqueue_copy, cl.enqueue_map_buffer, [], []

    def mapped(queue, buffer, *arguments):
        assert buffer.flags & cl.mem_flags.ALLOC_HOST_PTR
        pinned.append((result := mapping(queue, buffer, *arguments))[0])
        return result

    def copying(queue, *ends, **options):
        arrays = [end for end in ends if isinstance(end, np.ndarray)]
        pageable.extend(array for array in arrays if not any(np.shares_memory(array, own) for own in pinned))
        return copy(queue, *ends, **options)

    running, batches = session(), [random_feeds(PRODUCT, seed, N=size) for seed, size in enumerate((2, 3, 9, 40, 9, 9))]
    running.run(batches[0])
    monkeypatch.setattr(cl, "enqueue_map_buffer", mapped)
    monkeypatch.setattr(cl, "enqueue_copy", copying)
    for feeds, outputs in zip(batches[1:], list(run_stream(running, iter(batches[1:]))), strict=True):
        np.testing.assert_allclose(outputs["y"], run_onnxruntime(PRODUCT, feeds)["y"], atol=1e-4)
    assert (bool(pinned), pageable) == (True, [])
