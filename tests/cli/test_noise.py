"""What `bench` makes of a busy machine. Every time here is injected."""

import itertools

import onnx
import pytest

from netconv.kernels.gemm.multiply_adds import MultiplyAdds
from netconv.runtime.inspection import peaks, profiling
from netconv.runtime.inspection.peaks import Peaks
from netconv.runtime.inspection.profiling import LaunchTime
from netconv.workflows.benchmark.timing import Timing
from tests.support.graphs import make_model

STEADY, SCATTERED = [10, 10.2, 10.1, 10.4, 30], [10, 10, 12, 20, 25]


@pytest.mark.parametrize(
    ("milliseconds", "is_noisy"),
    [(STEADY, False), (SCATTERED, True), ([10, 20, 20, 20, 20], True), ([0.02, 0.03, 0.05, 0.08], False), ([7], False)],
)
def test_which_times_are_noisy(milliseconds, is_noisy):
    assert Timing.of(milliseconds).is_noisy == is_noisy


@pytest.mark.parametrize(
    ("slowdowns", "core_share", "is_noisy"),
    [([], 1, False), ([3] * 9, 1, False), ([3] * 999, 1, True), ([1, 3, 3] * 999, 1, True), ([], 0.5, True)],
)
def test_the_peaks_are_the_best_rates_and_a_lasting_load_shows(
    slowdowns, core_share, is_noisy, cpu_device, monkeypatch
):
    """The device does 100 GFLOP/s. A load slows the launches that outlast a time slice."""
    load = itertools.chain(slowdowns, itertools.repeat(1))

    def launch_times(device, source, problem, candidate):
        idle_ms = problem.flops / 100e6 if isinstance(problem, MultiplyAdds) else 50
        return [idle_ms * (next(load) if idle_ms > 4 else 1) for _ in range(5)], core_share

    monkeypatch.setattr(peaks, "_launch_times", launch_times)
    measured = peaks.measure_peaks.__wrapped__(cpu_device)
    assert (measured.gflops, measured.noisy) == (pytest.approx(100), is_noisy)


@pytest.fixture
def bench(tmp_path, cli, monkeypatch):
    """The model has 2 MFLOP, so that 10 ms are 0.2 GFLOP/s."""
    onnx.save(make_model("(float[100,100] x) => (float[] y)", "y = MatMul(x, w)", w=(100, 100)), tmp_path / "m.onnx")

    def run(*flags, whole=STEADY, layers=STEADY, peer=STEADY, peak=Peaks(1, 1)):  # noqa: B008
        times = itertools.cycle(layers)
        monkeypatch.setattr("netconv.workflows.benchmark.feeds.time_calls", lambda *_: Timing.of(whole))
        monkeypatch.setattr("netconv.workflows.benchmark.workflow.time_peer", lambda *_: Timing.of(peer))
        monkeypatch.setattr("netconv.workflows.benchmark.workflow.measure_peaks", lambda _: peak)
        monkeypatch.setattr(
            profiling, "time_launches", lambda plan: [LaunchTime(next(times) / len(plan.tasks), 0)] * len(plan.tasks)
        )
        return cli("bench", tmp_path / "m.onnx", "--per-layer", "--iters", 5, "--vs", "onnxruntime", *flags)

    return run


@pytest.mark.parametrize(
    ("injected", "culprit", "has_share"),
    [
        ({}, "", True),
        ({"whole": SCATTERED}, "netconv's times", True),
        ({"peer": SCATTERED}, "onnxruntime's times", True),
        ({"layers": SCATTERED}, "the layers' times", False),
        ({"peak": Peaks(1, 1, noisy=True)}, "the measured peaks", False),
        ({"peak": Peaks(0.05, 1)}, "the measured peaks", False),
    ],
)
def test_noise_is_told_and_withholds_the_share_of_the_peak(injected, culprit, has_share, bench):
    finished = bench("--json", **injected)
    assert (finished.json["noisy"], "too noisy" in finished.err) == (bool(culprit), bool(culprit))
    assert culprit in finished.err
    assert finished.json["layers"][0]["roof_share"] == pytest.approx(0.2 / 1.02 * has_share)
    row = next(line for line in bench(**injected).out.splitlines() if "EXECUTED" in line)
    assert row.count("%") == 1 + has_share


def test_a_layer_that_the_caches_take_past_the_peak(bench):
    assert ">100%" in bench(peak=Peaks(1, 0.003)).out
