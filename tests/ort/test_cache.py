"""The cache of plans saves the conversion, and never changes an answer."""

import gc
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import netconv
import netconv.onnxruntime as ort
from netconv.base import cache_folder
from netconv.runtime import on_demand
from netconv.runtime.device.devices import require_devices
from netconv.runtime.plan import cache
from tests.support.graphs import make_model
from tests.support.ort_sessions import affine, assert_outputs, assert_runs_alike, opened, reference, rows


def save_with_data(model, path):
    path.with_name("data").unlink(missing_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_a_second_session_converts_only_for_new_sizes(conversions, plans):
    model = affine(size=128)
    for batch, expected_conversions in [(2, 1), (2, 1), (3, 2), (2, 2), (4, 3), (5, 3), (3, 3)]:
        assert_runs_alike(opened(model), model, rows(batch, 128))
        assert len(conversions) == expected_conversions
    assert folder_bytes(plans) < 3 * model.ByteSize()  # its copy, and one set of packed weights


def test_a_plan_is_written_only_when_it_grows(plans):
    def files():
        return {(path.name, path.stat().st_ino) for path in plans.iterdir()}

    first, second = opened(affine()), opened(affine())  # as the workers of a service start side by side
    first.run(None, rows(2))
    before = files()
    second.run(None, rows(2))
    assert files() == before
    second.run(None, rows(3))
    assert files() != before


@pytest.mark.skipif(sys.platform != "linux", reason="it counts open files in /proc")
@pytest.mark.measures_memory
def test_sessions_hold_few_open_files(tmp_path):
    weights = {f"w{number}": (4,) for number in range(40)}
    model = make_model("(float[N, 4] x) => (float[N, 4] y)", f"y = Sum(x, {', '.join(weights)})", **weights)
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, path := tmp_path / "m.onnx", **options)
    opened(affine()).run(None, rows(2))
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    opened(affine()).run(None, rows(2))
    assert len(os.listdir("/proc/self/fd")) <= before
    session = opened(path)
    assert len(os.listdir("/proc/self/fd")) <= before
    assert_runs_alike(session, onnx.load(path), rows(2))


def test_segments_of_several_sessions_work_together(conversions):
    body = """s = ReduceSum<keepdims = 0>(x)
        c = Greater(s, zero)
        y = If<then_branch = a() => (float[?, 4] p) { p = Sin(x) },
               else_branch = b() => (float[?, 4] q) { q = Cos(x) }>(c)"""
    model = make_model("(float[N, 4] x) => (float[?, 4] y)", body, zero=0.0)
    for sign in (1, -1, 1, -1):
        assert_runs_alike(opened(model), model, {"x": sign * rows(2)["x"]})
    assert len(conversions) == 2


def test_other_weights_get_another_plan(tmp_path, conversions):
    """Only the external data differs, and it keeps its size and its time."""
    path = tmp_path / "m.onnx"
    for scale in (1, 2, 1):
        os.utime(save_with_data(affine(scale), path).with_name("data"), (0, 0))
        assert_runs_alike(opened(path), affine(scale), rows(2))
    assert len(conversions) == 2
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    save_with_data(affine(3), path)
    assert_runs_alike(opened(path.read_bytes(), options), affine(3), rows(2))


def test_a_model_and_its_data_may_be_links(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    save_with_data(affine(), blobs / "m.onnx")
    for name, blob in {"m.onnx": "1", "data": "2"}.items():
        (tmp_path / name).symlink_to((blobs / name).rename(blobs / blob))
    assert_runs_alike(opened(tmp_path / "m.onnx"), affine(), rows(2))


def test_other_options_devices_and_software_get_another_plan(conversions, monkeypatch):
    choices = [
        {},
        {"precision": "fp16"},
        {"kernel_family": "gpu"},
        *({"device": d.index} for d in require_devices()[1:]),
    ]
    for options in choices * 2:
        opened(affine(), **options).run(None, rows(2))
    assert len(conversions) == len(choices)
    for name in ("_PACKAGES", "_SOURCE"):
        with monkeypatch.context() as patch:
            patch.setattr(cache, name, "other")
            opened(affine())
    assert len(conversions) == len(choices) + 2


def test_a_changed_kernel_changes_the_digest_of_the_source(tmp_path, monkeypatch):
    (tmp_path / "kernels").mkdir()
    monkeypatch.setattr(cache.base, "__file__", str(tmp_path / "netconv" / "base" / "__init__.py"))
    digests = set()
    for text in "ab":
        (tmp_path / "kernels" / "conv.cl").write_text(text)
        digests.add(cache._source_digest())
    assert len(digests) == 2


@pytest.mark.parametrize("change", ["overwrite", "remove"])
def test_a_session_outlives_its_files(change, tmp_path, plans):
    path = save_with_data(affine(), tmp_path / "m.onnx")
    opened(path).run(None, rows(2))
    session = opened(path)
    if change == "overwrite":
        save_with_data(affine(2), path)
    else:
        path.unlink()
        shutil.rmtree(plans)
    assert_runs_alike(session, affine(), rows(3))


@pytest.mark.parametrize("seed", range(6))
def test_damaged_entries_are_made_again(seed, tmp_path, plans, conversions):
    onnx.save(affine(), path := tmp_path / "m.onnx")
    opened(path).run(None, rows(2))
    random = np.random.default_rng(seed)
    for entry in plans.iterdir():
        contents = bytearray(entry.read_bytes())
        contents[random.integers(len(contents))] ^= 1
        entry.unlink()
        entry.write_bytes([contents, contents[: random.integers(len(contents))], b""][seed % 3])
    for _ in ("converted", "cached"):
        assert_runs_alike(session := opened(path), affine(), rows(2))
    assert len(conversions) == 2
    onnx.save(affine(2), path)
    if seed % 3:
        assert_runs_alike(session, affine(), rows(3))
    else:  # a copy of the right length is not read until it is needed
        with pytest.raises(netconv.NetconvError, match="Open a new session"):
            session.run(None, rows(3))


def test_a_folder_that_cannot_be_written_is_still_read(conversions, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    opened(affine()).run(None, rows(2))
    monkeypatch.setattr(cache_folder, "temporary_file", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    for model, batch, expected_conversions in [(affine(), 2, 1), (affine(), 3, 2), (affine(2), 2, 3)]:
        assert_runs_alike(opened(model), model, rows(batch))
        assert len(conversions) == expected_conversions


def test_the_bound_drops_what_was_used_longest_ago(plans, conversions, monkeypatch):
    monkeypatch.setenv("NETCONV_PLAN_CACHE_MIB", "1")
    for scale in (1, 2, 3, 1, 4, 5, 1):  # each takes a quarter of the bound, and a little more
        opened(affine(scale, 256)).run(None, rows(2, 256))
        assert folder_bytes(plans) <= 1 << 20
        time.sleep(0.02)  # files' times are coarse
    assert len(conversions) == 5
    before = set(plans.iterdir())
    assert_runs_alike(opened(affine(size=600)), affine(size=600), rows(2, 600))  # too large to be kept
    assert before <= set(plans.iterdir())


def test_the_cache_can_be_turned_off(plans, monkeypatch):
    opened(affine(), cache=False).run(None, rows(2))
    monkeypatch.setenv("NETCONV_PLAN_CACHE_MIB", "0")
    opened(affine()).run(None, rows(2))
    assert not plans.exists()
    monkeypatch.setenv("NETCONV_PLAN_CACHE_MIB", "1G")
    with pytest.raises(netconv.NetconvError, match="NETCONV_PLAN_CACHE_MIB"):
        opened(affine())


def test_a_cached_plan_still_guards_against_overflow(conversions, caplog):
    model = make_model("(float[N, 4] x) => (float[N, 4] y)", "t = MatMul(x, w)\ny = MatMul(t, w)", w=(4, 4))
    opened(model, precision="fp16").run(None, rows(2))
    session, huge = opened(model, precision="fp16"), {"x": 1e6 * rows(2)["x"]}
    assert len(conversions) == 1
    assert_outputs(session.run(None, huge), reference(model).run(None, huge), 1e-2)
    assert "overflows half precision" in caplog.text


def test_kernels_that_await_their_check_are_not_cached(conversions, monkeypatch):
    monkeypatch.setenv("NETCONV_CHECK_KERNELS", "1")
    monkeypatch.setattr(on_demand, "wrong_kernels", lambda *arguments: [])
    monkeypatch.setattr(on_demand, "empty_tasks", list)
    for _ in range(2):
        opened(affine()).run(None, rows(2))
    assert len(conversions) == 2


def test_random_numbers_go_on_when_the_model_is_opened():
    model = make_model("(float[N, 4] x) => (float[N, 4] y)", "y = RandomUniformLike(x)")
    opened(model).run(None, rows(2))
    session = opened(model)
    (cached,), (compiled,) = (session.run(None, rows(batch)) for batch in (2, 3))
    assert not np.isin(cached, compiled).any()


ANSWERS = """
import sys, numpy, netconv.onnxruntime as ort
session = ort.InferenceSession(sys.argv[1])
print(session.run(["y"], {"x": numpy.ones((int(sys.argv[2]), 4), "f")})[0].mean(), "onnx" in sys.modules)
"""


def test_processes_share_the_folder_and_a_later_one_loads_no_compiler(tmp_path):
    (tmp_path / "programs").symlink_to(cache_folder.cache_folder() / "programs")
    onnx.save(affine(), path := tmp_path / "m.onnx")
    expected = reference(affine()).run(["y"], {"x": np.ones((2, 4), "f")})[0].mean()
    environment = os.environ | {"NETCONV_CACHE_DIR": str(tmp_path)}
    for count in (2, 1):
        command = [sys.executable, "-c", ANSWERS, path, "2"]
        processes = [
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(count)
        ]
        for process in processes:
            mean, has_onnx = process.communicate()[0].split()
            assert float(mean) == pytest.approx(expected)
    assert has_onnx == "False"


def test_the_external_data_of_a_sparse_weight_counts(tmp_path):
    model = make_model("(float[N, 4] x) => (float[N, 4] y)", "y = Add(x, b)", b=(4,))
    values = model.graph.initializer.pop()
    onnx.external_data_helper.set_external_data(values, "data")
    values.ClearField("raw_data")
    indices = onnx.numpy_helper.from_array(np.arange(4))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    for bias in (1, 2):
        np.full(4, bias, np.float32).tofile(tmp_path / "data")
        assert_outputs(opened(path).run(None, rows(2)), [rows(2)["x"] + bias])
