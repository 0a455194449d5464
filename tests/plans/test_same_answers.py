"""A plan gives its model's answers at every size that it was compiled for, and the same bits from Python and from C."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import netconv
from netconv.runtime.inspection.inspector import inspecting_plan
from netconv.runtime.plan.files import read_plan
from tests.support.c_runner import CError, CSession
from tests.support.control_graphs import ControlGraph
from tests.support.graphs import assert_close, make_model, random_feeds, run_onnxruntime
from tests.support.plans import CNN, CNN_SIZES, SEARCH, assert_all_agree, compiled
from tests.support.quantized_models import quantize_static
from tests.support.random_graphs import RandomGraph
from tests.support.round_trips import assert_same_bits
from tests.support.seeds import seeds
from tests.support.small_decoder import PAIRS, empty_caches, small_decoder, step_feeds

RUN_ALONE = """
import sys, numpy, netconv
numpy.save("y.npy", netconv.Session(sys.argv[1]).run(numpy.load("x.npy"))["y"])
unwanted = ("onnx", "pydantic", "jinja2", "netconv.runtime.compiler", "netconv.ir", "netconv.analysis")
print([name for name in sys.modules if name.startswith(unwanted)])
"""


@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_every_size_in_the_ranges(family, device, tmp_path):
    path = compiled(CNN, tmp_path, input_shape=CNN_SIZES, batch=(1, 3), kernel_family=family, device=device.index)
    runs = [random_feeds(CNN, N=batch, H=height, W=8) for batch in (2, 1, 3) for height in range(4, 21)]
    assert_all_agree(path, CNN, runs, device)


def test_python_loads_neither_onnx_nor_the_compiler(cnn_plan, tmp_path):
    np.save(tmp_path / "x.npy", (feeds := random_feeds(CNN, N=1, H=9, W=8))["x"])
    assert subprocess.check_output([sys.executable, "-c", RUN_ALONE, cnn_plan], cwd=tmp_path, text=True) == "[]\n"
    assert_close(np.load(tmp_path / "y.npy"), run_onnxruntime(CNN, feeds)["y"], 1e-4)


def test_a_result_does_not_depend_on_the_runs_before_it(tmp_path):
    """Where two specializations can run one size, they may round differently."""
    model = make_model("(float[1,8,T,4] x) => (y)", "y = Conv<pads=[1,1,1,1]>(x, w)", w=(8, 8, 3, 3))
    path = compiled(model, tmp_path, input_shape={"T": (2, 4000)}, check=False)
    lengths = (2, 9, 60, 200, 500, 4000)
    runs, usual = [random_feeds(model, T=length) for length in lengths], [*read_plan(path).specializations()][:2]
    assert any(all(each.evaluate_sizes({"x": (1, 8, n, 4)}) is not None for each in usual) for n in lengths)

    def taken(session, feeds):
        session.run(feeds)
        with inspecting_plan(session) as inspector:
            (launcher,) = inspector.replay(feeds).launchers
            return inspector.plan().segments[0].specializations.index(launcher.specialization)

    rising, falling = netconv.Session(path), netconv.Session(path)
    assert [taken(rising, feeds) for feeds in runs] == [taken(falling, feeds) for feeds in runs[::-1]][::-1]


def test_a_decoder_keeps_its_state(decoder_plan):
    session, in_c, model = netconv.Session(decoder_plan), CSession(decoder_plan), small_decoder()
    for prompt in (5, 1):
        caches, past = empty_caches(), 0
        for new in (prompt, *[1] * 62, 3, *[1] * 70):  # past two capacities
            feeds = step_feeds(new, past)
            expected, outputs = run_onnxruntime(model, feeds | caches), session.run(feeds)
            assert_same_bits(in_c.run(feeds), outputs)
            assert_close(outputs["logits"], expected["logits"], 1e-4)
            caches, past = {name: expected[output] for name, output in PAIRS.items()}, past + new
        assert_same_bits({name: in_c.read_state(name) for name in PAIRS}, session.state())
        session.reset()
        in_c.reset()


@pytest.mark.parametrize(("kind", "error"), [(netconv.Session, netconv.NetconvError), (CSession, CError)])
def test_a_failed_run_leaves_the_state_and_a_given_state_is_set(kind, error, decoder_plan):
    session = kind(decoder_plan)
    first, second = session.run(step_feeds(4, 0)), session.run(step_feeds(1, 4))
    session.reset()
    session.run(step_feeds(4, 0))
    with pytest.raises(error, match="index is out of range"):
        session.run(step_feeds(1, 4) | {"input_ids": np.array([[50]])})
    with pytest.raises(error, match=r"make .*5\. If the state of the last run does not fit these inputs, reset it"):
        session.run(step_feeds(1, 6))
    assert_same_bits(session.run(step_feeds(1, 4)), second)
    assert_same_bits(session.run(step_feeds(4, 0) | empty_caches()), first)


def test_a_recurrent_state_follows_the_batch_and_a_constant_one_is_given_once(tmp_path):
    model = make_model(
        "(float[T,B,3] x, float[1,B,4] h0, float[4] gain) => (y, hn)",
        "all, hn = GRU<hidden_size=4>(x, w, r, , , h0) y = Mul(all, gain)",
        w=(1, 12, 3),
        r=(1, 12, 4),
    )
    path = compiled(model, tmp_path, input_shape={"T": (1, 9), "B": (1, 3)}, state={"h0": "hn", "gain": "gain"})
    session, in_c = netconv.Session(path), CSession(path)
    state = {"h0": np.zeros((1, 3, 4), "f"), "gain": np.arange(4, dtype="f")}
    for run, error in ((session.run, netconv.NetconvError), (in_c.run, CError)):
        with pytest.raises(error, match="'gain' has no value yet"):
            run({"x": np.zeros((2, 3, 3), "f")})
    for step, length in enumerate((4, 1, 9)):
        feeds = {"x": random_feeds(model, step, T=length)["x"]} | ({} if step else {"gain": state["gain"]})
        expected, outputs = run_onnxruntime(model, state | feeds), session.run(feeds)
        assert_same_bits(in_c.run(feeds), outputs)
        assert_close(outputs["y"], expected["y"], 1e-4)
        state["h0"] = expected["hn"]


def test_counts_that_depend_on_data_and_a_loop(tmp_path):
    path = compiled(SEARCH, tmp_path, input_shape={"N": (1, 40)})
    runs = []
    for rows, kept, iterations in [(1, 0, 2), (1, 1, 1), (40, 40, 3), (40, 1, 0), (7, 0, 0), (23, 9, 30)]:
        x = np.abs(random_feeds(SEARCH, N=rows)["x"]) * np.where(np.arange(rows) < kept, 1, -1)[:, None]
        runs.append({"x": x.astype("f"), "n": np.array(iterations)})
    _, in_c = assert_all_agree(path, SEARCH, runs, tolerance=1e-3)
    assert in_c.check() > 2


@pytest.mark.parametrize("family", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_many_counts_need_few_specializations(family, tmp_path):
    """Each class of a detector has a count. Their mixes must not multiply, and their sum may be anything from 0 up."""
    lines = [
        f"s{n} = Gather<axis=1>(x, i{n}) k{n} = Greater(s{n}, zero) c{n} = Compress(s{n}, k{n}) m{n} = Softmax(c{n})"
        for n in range(12)
    ]
    body = f"{' '.join(lines)} all = Concat<axis=0>({', '.join(f'm{n}' for n in range(12))}) y = ReduceSum(all)"
    model = make_model("(float[20000,12] x) => (y, all)", body, zero=0.0, **{f"i{n}": n for n in range(12)})
    path = compiled(model, tmp_path, kernel_family=family)
    assert sum(len(segment.specializations) for segment in read_plan(path).plan.segments) < 12
    x = random_feeds(model)["x"]
    assert_all_agree(path, model, [{"x": x - limit} for limit in (-20, 0, 6, 7.5, 8.5, 20)], tolerance=1e-3)


def test_a_loop_that_appends(tmp_path):
    model = make_model(
        "(float[1,3] x, int64 n) => (y, steps)",
        """y, steps = Loop(n, yes, x) <body = b (int64 i, bool go, float[?,3] v) => (bool on, float[?,3] u, float s) {
        t = ReduceMean<axes=[0]>(v) c = Cos(t) u = Concat<axis=0>(v, c) s = ReduceSum<keepdims=0>(u)
        on = Identity(go) }>""",
        yes=True,
    )
    x = random_feeds(model)["x"]
    assert_all_agree(compiled(model, tmp_path), model, [{"x": x, "n": np.array(n)} for n in (1, 2, 5, 700)])


def test_random_operators_draw_as_the_model_does(tmp_path):
    model = make_model("(float[N,5] x) => (y)", "r = RandomNormalLike(x) y = Add(x, r)")
    path, feeds = compiled(model, tmp_path, input_shape={"N": (1, 4)}), random_feeds(model)
    sessions = netconv.Session(model, seed=7), netconv.Session(path, seed=7), CSession(path, seed=7)
    first, second = ([session.run(feeds)["y"] for session in sessions] for _ in range(2))
    assert_same_bits(first, first[:1] * 3)
    assert_same_bits(second, second[:1] * 3)
    assert not np.array_equal(first[0], second[0])
    assert sessions[2].check()


def test_quantized_kernels(device, tmp_path):
    onnx.save(CNN, tmp_path / "float.onnx")
    runs = [random_feeds(CNN, seed, N=1, H=12, W=8) for seed in range(3)]
    quantize_static(tmp_path / "float.onnx", tmp_path / "q.onnx", runs)
    model = onnx.load(tmp_path / "q.onnx")
    path = compiled(model, tmp_path, input_shape={"H": 12, "W": 8}, device=device.index)
    assert any("int8" in task.kernel for each in read_plan(path).specializations() for task in each.tasks)
    _, in_c = assert_all_agree(path, model, runs, device, tolerance=0.02)
    assert in_c.check()


def test_an_outlier_is_kept_from_nearby_outputs(tmp_path, caplog):
    model = make_model("(float[1,32,24,24] x) => (y)", "y = Conv<pads=[1,1,1,1]>(x, w)", w=(32, 32, 3, 3))
    path, ordinary = compiled(model, tmp_path), random_feeds(model)
    assert "winograd" in next(read_plan(path).specializations()).tasks[0].kernel
    marked = {"x": ordinary["x"].copy()}
    marked["x"][0, 0, 5, 5] = np.nan
    session, in_c = assert_all_agree(path, model, [ordinary, marked])
    assert "Layer 'y' has met a NaN" in in_c.notice
    assert "Layer 'y' has met a NaN" in caplog.text
    assert_same_bits(in_c.run(ordinary), session.run(ordinary))
    assert not in_c.notice


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_values_that_do_not_fit_half_precision_run_again(scale, tmp_path):
    model = make_model("(float[4,16] x) => (y)", "a = MatMul(x, v) y = MatMul(a, w)", v=(16, 16), w=(16, 16))
    path, x = compiled(model, tmp_path, precision="fp16"), random_feeds(model)["x"]
    session, in_c = assert_all_agree(path, model, [{"x": x}, {"x": x * np.float32(scale)}], tolerance=5e-3)
    assert session.widened == ["a"]
    with pytest.raises(netconv.NetconvError, match="--precision cannot change a plan"):
        netconv.Session(path, precision="fp32")
    assert "Layer 'a' does not fit half precision" in in_c.notice


@pytest.mark.parametrize("seed", seeds(2, 150))
def test_random_graphs(seed, tmp_path):
    graph = RandomGraph(seed)
    model, path = graph.model(), tmp_path / "m.plan"
    shapes = {name: array.shape for name, array in graph.feeds.items()}
    family = "gpu" if seed % 3 == 2 else "cpu"
    netconv.compile(netconv.convert(model, **graph.options()), path, input_shape=shapes, kernel_family=family)
    _, in_c = assert_all_agree(path, model, [graph.feeds])
    in_c.check()


@pytest.mark.parametrize("seed", seeds(1, 60))
def test_random_loops_branches_and_sizes_from_data(seed, tmp_path):
    graph = ControlGraph(seed, has_sequences=False)
    path = compiled(graph.model, tmp_path, input_shape={"N": (1, 17)}, kernel_family="gpu" if seed % 3 == 2 else "cpu")
    runs = [graph.feeds(*case) for case in ((6, 0.05), (6, 9), (1, -0.3), (13, -9), (2, 0.6), (17, 0.2), (6, -0.4))]
    _, in_c = assert_all_agree(path, graph.model, runs)
    in_c.check()


def test_a_scatter_of_any_count_has_one_specialization(tmp_path):
    model = make_model(
        "(float[9] x) => (y)",
        "k = Greater(x, zero) n = NonZero(k) i = Squeeze(n, first) "
        "g = Gather(x, i) u = Neg(g) y = ScatterElements(x, i, u)",
        zero=0.0,
        first=[0],
    )
    path, x = compiled(model, tmp_path), random_feeds(model)["x"]
    assert [len(segment.specializations) for segment in read_plan(path).plan.segments] == [1, 1]
    assert_all_agree(path, model, [{"x": x + shift} for shift in (0, -20, 20)])


def test_a_negative_size_is_refused_after_a_run_that_had_none(tmp_path):
    model = make_model("(float[1,4] x, int64[2] n) => (y)", "z = Expand(x, n) y = Concat<axis=0>(x, x, x, z)")
    feeds = random_feeds(model) | {"n": np.array([2, 1])}
    from_plan, in_c = assert_all_agree(compiled(model, tmp_path), model, [feeds])
    from_model, negative = netconv.Session(netconv.convert(model)), feeds | {"n": np.array([-2, 1])}
    from_model.run(feeds)
    with pytest.raises(netconv.NetconvError, match=r"'z' \(Expand\): its output \[-2, 4\] would have a negative size"):
        from_model.run(negative)
    for session, error in ((from_plan, netconv.NetconvError), (in_c, CError)):
        with pytest.raises(error):
            session.run(negative)
        assert session.run(feeds)["y"].shape == (5, 4)
