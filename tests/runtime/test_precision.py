import shlex

import numpy as np
import onnx
import pytest

import netconv
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    convert,
    make_model,
    plan_facts,
    random_feeds,
    run_onnxruntime,
)

families = pytest.mark.parametrize("family", ["cpu", "gpu"])
IMAGES = "(float[2,8,9,7] x) => (float[N,C,H,W] y)"


def half_session(model, **options):
    return netconv.Session(convert(model), precision="fp16", **options)


def stored_types(session, feeds):
    layers = plan_facts(session, feeds).schedule.layers
    return {layer.work.name: layer.work.problems[-1].output.view.dtype.name for layer in layers if layer.tasks}


@families
def test_storage_is_half_and_sums_are_not(family, device):
    """In half, a running sum of ones stops at 2048. 2049 is the first integer that half cannot store."""
    w = np.ones((5000, 2), np.float32)
    w[2049:, 1] = 0
    model = make_model("(float[1,5000] x) => (float[1,2] y)", "s = MatMul(x, w) y = CumSum(s, zero)", w=w, zero=0)
    session = half_session(model, device=device.index, kernel_family=family)
    assert session.run({"x": np.ones((1, 5000), np.float32)})["y"].tolist() == [[5000, 2048]]


@families
def test_memory_halves(family):
    body = "a = Conv<strides=[1,1]>(x, w) b = MaxPool<kernel_shape=[3,3]>(a) y = GlobalMaxPool(b)"
    model = make_model(IMAGES, body, w=(512, 8, 1, 1))
    feeds, sizes = random_feeds(model), []
    for precision in ("fp32", "fp16"):
        plan = plan_facts(netconv.Session(convert(model), kernel_family=family, precision=precision), feeds)
        arguments = [each for each in plan.schedule.tasks[0].launches[-1].arguments if not isinstance(each, int)]
        sizes.append([plan.activation_bytes, sum(view.storage.nbytes for view in arguments if view.is_constant)])
    np.testing.assert_allclose(np.divide(sizes[1], sizes[0]), 0.5, atol=0.03)


def overflowing():
    body = "a = Conv(x, w) [big one] b = Conv(a, huge) c = Conv(b, tiny) y = Tanh(c)"
    random = np.random.default_rng(0)
    huge, tiny = (scale * random.standard_normal((8, 8, 1, 1)).astype(np.float32) for scale in (9000, 2e-6))
    return make_model(IMAGES, body.replace("[big one]", '["big one"]'), w=(8, 8, 1, 1), huge=huge, tiny=tiny)


@families
def test_validate_names_the_layer_that_overflows_and_its_flag_avoids_that(family, device, tmp_path, cli):
    onnx.save(overflowing(), tmp_path / "m.onnx")
    command = ["validate", tmp_path / "m.onnx", "--precision", "fp16", "--kernel-family", family]
    command += ["--device", device.index, "--json"]
    widened = cli(*command)
    assert (widened.json["first_overflow"], widened.json["ran"]["widened"]) == ("big one", ["big one"])
    kept = cli(*command, *shlex.split(widened.err.rpartition("as with ")[2].rstrip(".\n")))
    assert (kept.json["first_overflow"], kept.json["tolerance"], kept.err) == (None, 3e-2, "")


def test_a_layer_leaves_half_precision_in_the_run_that_overflows_it(caplog):
    model = overflowing()
    session, feeds = half_session(model), random_feeds(model)
    assert_agrees(session, model, {"x": feeds["x"] / 100}, 1e-2)
    assert (caplog.text, session.widened) == ("", [])
    assert_agrees(session, model, feeds, 1e-2)
    assert "'big one' overflows" in caplog.text
    assert session.widened == ["big one"]
    assert stored_types(session, feeds)["a"] == "float16"


@pytest.mark.parametrize("search", ["", "n = NonZero(x)"], ids=["one segment", "several"])
def test_an_overflow_through_several_layers_does_not_reach_the_state(search):
    body = f"a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) y = Add(c, total) next = Neg(y) {search}"
    signature = f"(float[2,4] x, float[2,4] total) => (float[2,4] y, float[2,4] next{', int64[2,?] n' * bool(search)})"
    model, x = make_model(signature, body, w=np.eye(4, dtype=np.float32) * 2), np.full((2, 4), 6e4, np.float32)
    session = half_session(model, state={"total": "next"})
    assert [session.run({"x": x * k})["y"][0, 0] for k in (1, 3)] == [48e4, 96e4]
    assert session.widened == ["a", "b"]


@pytest.mark.parametrize("command", [["run"], ["bench", "--iters", 1]], ids=["run", "bench"])
def test_the_json_lists_the_layers_that_left_half_precision(command, tmp_path, cli):
    onnx.save(overflowing(), tmp_path / "m.onnx")
    assert cli(*command, tmp_path / "m.onnx", "--precision", "fp16", "--json").json["widened"] == ["big one"]


def test_a_kept_layer_widens_the_concat_that_it_lies_in():
    body = "a = Conv(x, w) b = Conv(x, v) c = Concat<axis=1>(a, b) d = Conv(c, u) y = MaxPool<kernel_shape=[2,2]>(d)"
    model = make_model(IMAGES, body, w=(3, 8, 1, 1), v=(5, 8, 1, 1), u=(4, 8, 1, 1))
    feeds = random_feeds(model)
    assert stored_types(half_session(model), feeds) == {"a": "float16", "b": "float16", "d": "float16"} | OUTPUT
    kept = half_session(model, keep_fp32=["b"])
    assert stored_types(kept, feeds) == {"a": "float32", "b": "float32", "d": "float16"} | OUTPUT
    assert_agrees(kept, model, feeds, 3e-3)


OUTPUT = {"y": "float32", "y (output)": "float32"}


def test_masked_scores_and_positions_stay_float32(caplog):
    body = """q = MatMul(x, w) t = Transpose(q) s = MatMul(q, t) m = Mul(mask, lowest) masked = Add(s, m)
              y = Softmax(masked) f = Cast<to=1>(ids) next = Add(f, one) z = Cast<to=7>(next)"""
    signature = "(float[3,4] x, float[3,3] mask, int64[2] ids) => (float[3,3] y, int64[2] z)"
    model = make_model(signature, body, w=(4, 4), lowest=-3e38, one=1.0)
    feeds = {"x": random_feeds(model)["x"] / 4, "mask": np.tri(3, dtype=np.float32), "ids": np.array([4098, 70000])}
    assert_agrees(half_session(model), model, feeds, 3e-3)
    assert not caplog.text


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_weights_that_half_cannot_hold_stay_float32(scale):
    model = make_model("(float[3,4] x) => (float[3,4] y)", "y = MatMul(x, w)", w=np.eye(4, dtype=np.float32) * scale)
    feeds = random_feeds(model)
    assert_close(half_session(model).run(feeds)["y"], run_onnxruntime(model, feeds)["y"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep-fp32", "a"], "goes with --precision fp16"),
        (["--precision", "fp16", "--keep-fp32", "big"], "'big one'"),
    ],
)
def test_bad_flags(flags, message, tmp_path, cli):
    onnx.save(overflowing(), tmp_path / "m.onnx")
    assert message in cli("run", tmp_path / "m.onnx", *flags, status=2).err


@families
def test_a_layer_that_underflows_runs_in_float32(family, caplog):
    body = "a = Conv(x, w) b = Conv(a, tiny) c = Conv(b, huge) y = Tanh(c)"
    random = np.random.default_rng(0)
    tiny, huge = (scale * random.standard_normal((8, 8, 1, 1)).astype(np.float32) for scale in (1e-9, 1e7))
    model = make_model("(float[2,8,39,37] x) => (float[] y)", body, w=(8, 8, 1, 1), tiny=tiny, huge=huge)
    feeds = random_feeds(model)
    assert_agrees(half_session(model, kernel_family=family, keep_fp32=["b"]), model, feeds, 1e-2)
    assert not caplog.text
    assert_agrees(half_session(model, kernel_family=family), model, feeds, 1e-2)
    assert "'b' underflows" in caplog.text


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, w) p = Softmax<axis=1>(a) l = Log(p) y = Mul(p, l)",
        "a = Conv(x, w) p = Mul(x, large) c = Concat<axis=1>(a, p) s = Sin(p) m = ReduceMin(c) y = Max(s, m)",
    ],
    ids=["read by a logarithm", "placed in a concat"],
)
def test_other_values_that_half_would_ruin(body):
    model = make_model(IMAGES, body, w=(8, 8, 1, 1), large=1000.0)
    assert_agrees(half_session(model), model, random_feeds(model), 1e-2)


@pytest.mark.parametrize("last", ["Gather(table, fours)", "Reshape(table, fours)"], ids=["an index", "a later segment"])
def test_an_overflow_is_avoided_before_it_can_make_another_layer_fail(last):
    body = f"""big = MatMul(x, up) mean = MatMul(big, down) small = Mul(mean, k) rounded = Round(small)
        whole = Cast<to=7>(rounded) fours = Squeeze(whole) y = {last}"""
    weights = {"up": np.full((4, 4), 1e3, np.float32), "down": np.full((4, 2), 1 / 4, np.float32), "k": 1e-6}
    model = make_model("(float[1,4] x) => (y)", body, table=np.arange(16), **weights)
    session, feeds = half_session(model), {"x": np.full((1, 4), 1e3, np.float32)}
    assert session.run(feeds)["y"].tolist() == run_onnxruntime(model, feeds)["y"].tolist()
    assert session.widened
