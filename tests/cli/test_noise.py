"""What `bench` makes of a busy machine. The times are injected, except where a test plants a real load."""

import itertools
import subprocess
import sys

import onnx
import pytest

from netconv.base.cores import usable_cores
from netconv.kernels.gemm.multiply_adds import MultiplyAdds
from netconv.runtime.inspection import peaks, profiling
from netconv.runtime.inspection.peaks import Peaks
from netconv.runtime.inspection.profiling import LaunchTime
from netconv.workflows.benchmark import load
from netconv.workflows.benchmark.timing import Timing
from tests.support.graphs import make_model
from tests.support.small_decoder import small_decoder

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
    factors = itertools.chain(slowdowns, itertools.repeat(1))

    def launch_times(device, source, problem, candidate):
        idle_ms = problem.flops / 100e6 if isinstance(problem, MultiplyAdds) else 50
        return [idle_ms * (next(factors) if idle_ms > 4 else 1) for _ in range(5)], core_share

    monkeypatch.setattr(peaks, "_launch_times", launch_times)
    measured = peaks.measure_peaks.__wrapped__(cpu_device)
    assert (measured.gflops, measured.noisy) == (pytest.approx(100), is_noisy)


@pytest.fixture
def bench(tmp_path, cli, monkeypatch):
    """The model has 2 MFLOP, so that 10 ms are 0.2 GFLOP/s."""
    onnx.save(make_model("(float[100,100] x) => (float[] y)", "y = MatMul(x, w)", w=(100, 100)), tmp_path / "m.onnx")

    def run(*flags, whole=STEADY, layers=STEADY, peer=STEADY, peak=Peaks(1, 1)):  # noqa: B008
        times = itertools.cycle(layers)
        monkeypatch.setattr(load.LoadMeter, "cpu_share", lambda _: 1.0)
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


@pytest.mark.parametrize(
    ("cpu", "waited", "idle", "throttles", "share"),
    [
        pytest.param(4, 0, 0, 0, 1, id="all cores, alone"),
        pytest.param(4, 3, 0, 0, 1, id="more threads than cores"),
        pytest.param(1, 0, 3, 0, 1, id="one thread, alone"),
        pytest.param(1, 0, 0, 0, 1, id="one thread with a core of its own, on a busy machine"),
        pytest.param(1, 0.5, 3, 0, 1, id="threads that hand work to each other"),
        pytest.param(0.01, 0.02, 0, 0, 1, id="a host that sleeps while a GPU works"),
        pytest.param(0.1, 0.4, 0, 0, 0.2, id="a host that a GPU has to wait for"),
        pytest.param(1, 3, 0, 0, 0.25, id="other processes"),
        pytest.param(2, 2, 2, 10, 0.5, id="a quota"),
    ],
)
def test_the_share_of_the_processors_in_one_second_on_four_cores(cpu, waited, idle, throttles, share, monkeypatch):
    start = load._Counters(5, 7, {"kept": 3, "ended": 9}, 11, 2)
    end = load._Counters(6, 7 + cpu, {"kept": 3 + waited / 2, "new": waited / 2}, 11 + idle, 2 + throttles)
    monkeypatch.setattr(load, "_read_counters", iter([start, end]).__next__)
    monkeypatch.setattr(load, "usable_cores", lambda: 4)
    assert load.LoadMeter().cpu_share() == pytest.approx(share)


@pytest.mark.parametrize(
    ("groups", "folder"), [("0::/", ""), ("0::/a/b", "a"), ("3:memory:/m\n2:cpu,cpuacct:/docker/1", "cpu,cpuacct")]
)
def test_a_quota_is_found_in_either_version_of_control_groups(groups, folder, tmp_path, monkeypatch):
    for path, text in (("self/cgroup", groups), (f"groups/{folder}/cpu.stat", "nr_periods 9\nnr_throttled 7\n")):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(load, "_PROC", tmp_path)
    monkeypatch.setattr(load, "_CGROUPS", tmp_path / "groups")
    assert load._throttles() == 7


@pytest.mark.parametrize("flags", [[], ["--decode", 2], ["--sweep", "length=1:3"]], ids=["one size", "decode", "sweep"])
def test_every_kind_of_benchmark_tells_of_a_load_and_keeps_its_json(flags, tmp_path, cli, monkeypatch):
    onnx.save(small_decoder(), tmp_path / "m.onnx")
    finished = {}
    for share in (1.0, 0.2):
        monkeypatch.setattr(load.LoadMeter, "cpu_share", lambda _, share=share: share)
        finished[share] = cli("bench", tmp_path / "m.onnx", "--iters", 1, "--warmup", 0, "--json", *flags)
    assert "noisy" not in finished[1.0].err
    assert "left the runs 20% of the processor time" in finished[0.2].err
    assert finished[0.2].json.get("noisy", True)
    assert "cpu_share" not in finished[0.2].out


@pytest.mark.slow
@pytest.mark.parametrize("counts_waiting", [True, False])
@pytest.mark.parametrize("size", [4, 1000])
def test_a_planted_load_is_noticed(size, counts_waiting, tmp_path, cli, monkeypatch):
    model = make_model(f"(float[{size},{size}] x) => (float[] y)", "y = MatMul(x, w)", w=(size, size))
    onnx.save(model, tmp_path / "m.onnx")
    cli("bench", tmp_path / "m.onnx", "--iters", 1)  # builds the programs
    if not counts_waiting:
        monkeypatch.setattr(load, "_PROC", tmp_path)
    spin = "import time\nprint(flush=True)\nwhile time.process_time() < 60: pass"
    others = [subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) for _ in range(4 * usable_cores())]
    try:
        for other in others:
            other.stdout.readline()
        finished = cli("bench", tmp_path / "m.onnx", "--json")
    finally:
        for other in others:
            other.kill()
            other.communicate()
    assert finished.json["noisy"]
    assert "of the processor time" in finished.err
