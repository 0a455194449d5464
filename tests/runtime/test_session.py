from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netconv
from netconv import NetconvError
from netconv.runtime.device.programs import ProgramCache
from tests.support.graphs import assert_agrees, convert, make_model, random_feeds, scheduled

SOURCE = make_model("(float[N,3,H,W] x) => (float[] y)", "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)", w=(20, 3, 3, 3))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"X": np.zeros((1, 3, 4, 4), np.float32)}, "Did you mean 'x'"),
        ({}, "'x' is missing"),
        ({"x": np.zeros((1, 3, 4, 4))}, "is float64"),
        ({"x": np.zeros((1, 4, 4, 3), np.float32)}, r"is float32\[1, 4, 4, 3\]"),
    ],
)
def test_a_wrong_input_shows_what_is_expected(inputs, message):
    with pytest.raises(NetconvError, match=message + r".*expects 'x' float32\[N, 3, H, W\]"):
        netconv.Session(convert(SOURCE)).run(inputs)


def test_inputs_need_not_be_contiguous():
    x = random_feeds(SOURCE, H=5, W=5)["x"].transpose(0, 1, 3, 2)
    assert_agrees(netconv.Session(convert(SOURCE)), SOURCE, {"x": x})


def test_an_empty_batch():
    assert netconv.Session(convert(SOURCE)).run({"x": np.zeros((0, 3, 4, 4), np.float32)})["y"].shape == (0, 20, 4, 4)


def test_threads_share_a_session_over_more_shapes_than_it_keeps():
    session = netconv.Session(convert(SOURCE))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_agrees(session, SOURCE, random_feeds(SOURCE, n, W=2 + n % 12)), range(40)))


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"kernels": {"y": "conv_plain"}}, "conv_plain"),
        ({"kernels": {"c": "conv_direct:3x1"}, "kernel_family": "cpu"}, "conv_direct:3x1"),
        ({"kernel_family": "gpu"}, ("conv_registers", "conv_local")),
        ({"local_sizes": {"c": (5, 3, 1)}, "kernel_family": "cpu"}, "conv_"),
    ],
)
def test_overrides(options, kernel, device):
    converted, feeds = convert(SOURCE), random_feeds(SOURCE, H=9, W=7)
    assert_agrees(netconv.Session(converted, device=device.index, **options), SOURCE, feeds)
    layer = scheduled(converted, feeds, device=device.index, **options)["c"]
    assert layer.kernel.startswith(kernel)
    assert "local_sizes" not in options or layer.launches[-1].local_size in [(15,), (5, 3), (5, 3, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": {"c": "conv_depthwise"}}, "It can run: .*conv_plain"),
        ({"local_sizes": {"c": (10**6,)}}, "at most"),
        ({"device": "abacus"}, "The devices are 0: "),
    ],
)
def test_an_impossible_override_lists_what_is_possible(options, message):
    with pytest.raises(NetconvError, match=message):
        netconv.Session(convert(SOURCE), **options).run(random_feeds(SOURCE))


def test_the_program_cache_restores_and_survives_damage(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path))

    def build():
        program = ProgramCache(device.context, device.handle, device.identity).get(
            "kernel void one(global int* y) { *y = 1; }"
        )
        assert program.kernel_names == "one"
        (file,) = (tmp_path / "programs").iterdir()
        return file, file.stat().st_ino

    file, first = build()
    assert build() == (file, first)
    file.write_bytes(file.read_bytes()[:100])
    assert build() != (file, first)


def test_any_byte_but_zero_is_true():
    """Pillow's masks hold 255."""
    session = netconv.Session(make_model("(bool[4] x) => (float[4] y)", "y = Cast<to = 1>(x)"))
    assert session.run(np.uint8([0, 1, 2, 255]).view(bool))["y"].tolist() == [0, 1, 1, 1]
