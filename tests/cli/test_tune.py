import dataclasses

import onnx
import pytest

from netconv.kernels.conv.conv_direct import DirectConv
from netconv.kernels.conv.conv_winograd import WinogradConv
from netconv.kernels.core.formula import RESULT, term
from netconv.kernels.registry import VARIANTS
from netconv.runtime.compiler.tuning_cache import TunedConfig, read_tuned, save_tuned
from netconv.runtime.device.devices import find_device
from netconv.workflows.tuning import search
from tests.support.graphs import make_model


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path / "cache"))
    trials = search._Tuner._trials
    monkeypatch.setattr(search._Tuner, "_trials", lambda self, task: trials(self, task)[:3])
    monkeypatch.setattr(search, "_HOPELESS", 100)
    onnx.save(
        make_model("(float[1,16,12,12] x) => (float[] y)", "y = Conv(x, w)", w=(16, 16, 3, 3)), tmp_path / "m.onnx"
    )
    return tmp_path / "m.onnx"


def pretend_fastest(monkeypatch, name):
    """In place of the clock, so that the tests do not depend on the machine."""

    def times(self, plan):
        return {self._key(task): 1 if task.choice.candidate.is_named(name) else 2 for task in plan.schedule.tasks}

    monkeypatch.setattr(search._Tuner, "_times", times)


def kernel_in_use(cli, source, *flags):
    report = cli("bench", source, "--per-layer", "--iters", 1, "--kernel-family", "cpu", *flags, "--json").json
    return report["layers"][0]["kernel"].partition(":")[0], report["tuned"]


def test_a_result_is_cached_and_used(source, cli, monkeypatch):
    assert kernel_in_use(cli, source) == ("conv_winograd", False)
    pretend_fastest(monkeypatch, "conv_direct")
    cli("tune", source, "--no-rewrites", "--kernel-family", "cpu")
    assert kernel_in_use(cli, source) == ("conv_direct", True)
    cli("validate", source, "--kernel-family", "cpu")
    pretend_fastest(monkeypatch, WinogradConv.name)
    cli("tune", source, "--no-rewrites", "--kernel-family", "cpu")
    assert kernel_in_use(cli, source) == ("conv_winograd", False)


def test_a_result_can_be_turned_off_and_holds_for_one_version_of_its_kernel(source, cli, monkeypatch):
    pretend_fastest(monkeypatch, "conv_direct")
    cli("tune", source, "--no-rewrites", "--kernel-family", "cpu")
    assert kernel_in_use(cli, source) == ("conv_direct", True)
    assert kernel_in_use(cli, source, "--no-tuning") == ("conv_winograd", False)
    for variant in VARIANTS:
        if variant.name == "conv_direct":
            monkeypatch.setitem(vars(variant), "version", "another")
    assert kernel_in_use(cli, source) == ("conv_winograd", False)


def test_a_fast_kernel_with_a_wrong_output_is_rejected(source, cli, monkeypatch):
    right = DirectConv.launches

    def wrong(self, problem, target, tile):
        return right(
            self, dataclasses.replace(problem, output=problem.output.of(term("{0} * 1.01f", RESULT))), target, tile
        )

    monkeypatch.setattr(DirectConv, "launches", wrong)
    pretend_fastest(monkeypatch, "conv_direct")
    (layer,) = cli("tune", source, "--no-rewrites", "--kernel-family", "cpu", "--json").json["layers"]
    assert "its output is wrong" in layer["rejected"][0]["reason"]
    assert kernel_in_use(cli, source) == ("conv_winograd", False)


def test_with_the_real_clock(source, cli):
    report = cli("tune", source, "--no-rewrites", "--kernel-family", "cpu", "--json").json
    assert (report["layers"][0]["tried"], report["layers"][0]["rejected"], report["untried"]) == (3, [], 0)


def test_a_damaged_file_counts_as_empty(source):
    path = save_tuned(find_device().identity, {"key": TunedConfig("conv_plain", (2,))})
    assert read_tuned(find_device().identity) == {"key": TunedConfig("conv_plain", (2,))}
    path.write_text('{"key": {"kernel": "conv_plain", "local_size": [0]}}')
    assert read_tuned(find_device().identity) == {}
