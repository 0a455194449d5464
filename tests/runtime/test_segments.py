"""Sizes that depend on data, branches, loops and sequences, against ONNX Runtime."""

import numpy as np
import pytest

import netconv
from netconv.analysis.binding import Binder
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    convert,
    make_model,
    random_feeds,
    run_onnxruntime,
    scheduled,
)

FAMILIES = ["cpu", "gpu"]
INTEGERS = {"zero": np.array(0), "one": np.array(1), "first": np.array([0]), "second": np.array([1]), "flat": [-1]}
SUM_BODY = """body = b (int64 i, bool go, float[] sum) => (bool more, float[] next, float[] row) {
    row = Gather(x, i)  next = Add(sum, row)  peak = ReduceMax<keepdims=0>(next)  more = Less(peak, limit) }"""
MODELS = {
    "non-zero": ("(y)", "m = Greater(x, limit)  y = NonZero(m)"),
    "masked": ("(y)", "m = Greater(x, limit)  at = NonZero(m)  t = Transpose(at)  v = GatherND(x, t)  y = Exp(v)"),
    "compressed rows": (
        "(y, z)",
        """r = ReduceMax<axes=[1], keepdims=0>(x)  m = Greater(r, limit)  c = Compress<axis=0>(x, m)
        p = MatMul(c, w)  y = Relu(p)  z = ReduceMean<axes=[0], keepdims=0>(y)""",
    ),
    "unique": ("(y, i, j, n)", "r = Round(x)  y, i, j, n = Unique<sorted=0>(r)"),
    "unique rows": ("(y, i, j, n)", "g = Greater(x, limit)  r = Cast<to=1>(g)  y, i, j, n = Unique<axis=0>(r)"),
    "computed arguments": (
        "(a, b, c, d, e)",
        """m = Greater(x, limit)  ones = Cast<to=7>(m)  n = ReduceSum<keepdims=0>(ones)  k = Unsqueeze(n, first)
        f = Reshape(x, flat)  a = Range(zero, n, one)  b, unused = TopK(f, k)  c = Slice(f, first, k)
        pair = Concat<axis=0>(k, second)  d = Expand(limit, pair)  e = Tile(x, pair)""",
    ),
    "branch": (
        "(y)",
        """s = ReduceMax<keepdims=0>(x)  c = Greater(s, limit)
        y = If(c) <then_branch = t () => (float[] a) {
                       m = Greater(x, limit)  f = Reshape(m, flat)  a = Compress(x, f) },
                   else_branch = e () => (float[] b) { p = MatMul(x, w)  b = Reshape(p, flat) }>""",
    ),
    "loop that stops": (
        "(y, rows)",
        f"s = Shape(x)  n = Gather(s, zero)  c = Less(limit, huge)  y, rows = Loop(n, c, start) <{SUM_BODY}>".replace(
            "float[] row)", "float[4] row)"
        ),
    ),
    "loop that appends": (
        "(y)",
        """s = Shape(x)  n = Gather(s, zero)  c = Less(limit, huge)
        y = Loop(n, c, start) <body = b (int64 i, bool go, float[?] list) => (bool more, float[?] longer) {
            row = Gather(x, i)  m = Greater(row, limit)  kept = Compress(row, m)
            longer = Concat<axis=0>(list, kept)  more = Identity(go) }>""",
    ),
    "nested loops": (
        "(y)",
        """s = Shape(x)  n = Gather(s, zero)  c = Less(limit, huge)  empty = SequenceEmpty()
        rows = Loop(n, c, empty) <body = b (int64 i, bool go, seq(float[]) list) => (bool more, seq(float[]) longer) {
            row = Gather(x, i)
            last = Loop(i, go, row) <body = inner (int64 j, bool on, float[4] v) => (bool still, float[4] u) {
                t = Tanh(v)  u = Add(t, start)  still = Identity(on) }>
            longer = SequenceInsert(list, last)  more = Identity(go) }>
        whole = SequenceInsert(rows, start, zero)  y = ConcatFromSequence<axis=1, new_axis=1>(whole)""",
    ),
    "scan": (
        "(y, z)",
        """y, z = Scan(start, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
            body = b (float[4] h, float[4] row) => (float[4] next, float[3] out) {
                a = Add(h, row)  next = Tanh(a)  out = MatMul(next, w) }>""",
    ),
    "split and map": (
        "(y, n)",
        """parts = SplitToSequence<axis=1>(x)  n = SequenceLength(parts)
        mapped = SequenceMap(parts, limit) <body = b (float[?,1] p, float q) => (float[?,1] r) { r = Mul(p, q) }>
        fewer = SequenceErase(mapped, one)  y = ConcatFromSequence<axis=-1>(fewer)""",
    ),
}


def segmented_model(name):
    outputs, body = MODELS[name]
    weights = INTEGERS | {"w": (4, 3), "start": (4,), "huge": 1e9}
    return make_model(f"(float[N,4] x, float limit) => {outputs}", body, **weights)


def feeds_of(model, rows, limit, seed=0):
    return random_feeds(model, seed, N=rows) | {"limit": np.array(limit, np.float32)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", MODELS)
def test_many_some_one_and_none(name, family):
    model = segmented_model(name)
    session = netconv.Session(convert(model), kernel_family=family)
    top = np.sort(feeds_of(model, 5, 0)["x"].ravel())
    for rows, limit in ((5, 99), (5, 1), (5, top[-2]), (9, -99), (5, 99), (1, 0), (7, 2)):
        assert_agrees(session, model, feeds_of(model, rows, limit))


def test_layers_are_fused_inside_a_loop_unless_switched_off():
    model = segmented_model("scan")
    for switches, status in (([], "FUSED"), (["y"], "EXECUTED")):
        layers = scheduled(convert(model, disable_fusing=switches), feeds_of(model, 5, 0)).values()
        assert [layer.work.status for layer in layers if layer.work.type == "Tanh"] == [status]


def test_a_loop_that_never_iterates_keeps_its_outputs_types():
    model = segmented_model("loop that stops")
    assert_agrees(netconv.Session(convert(model)), model, feeds_of(model, 0, 1))


def test_a_loop_that_never_iterates_infers_the_shape_that_its_body_leaves_open():
    body = """y = Loop(n, yes) <body = b (int64 i, bool c) => (bool d, float[?,?] r) { r = Neg(x)  d = Identity(c) }>"""
    model = make_model("(float[2,3] x, int64 n) => (y)", body, yes=True)
    assert netconv.Session(convert(model)).run(random_feeds(model) | {"n": np.array(0)})["y"].shape == (0, 2, 3)


def test_a_loop_that_attends_to_what_it_appends_soon_stops_planning(monkeypatch):
    body = """y = Loop(n, yes, x) <body = b (int64 i, bool c, float[?,8] v) => (bool d, float[?,8] u) {
        t = Transpose(v)  s = MatMul(v, t)  m = ReduceMean<axes=[0]>(s)  r = MatMul(m, v)  q = Tanh(r)
        u = Concat<axis=0>(v, q)  d = Identity(c) }>"""
    model, plans, bind = make_model("(float[2,8] x, int64 n) => (y)", body, yes=True), [], Binder.bind_segment
    session = netconv.Session(convert(model), kernel_family="cpu")  # a GPU chooses tiles for a few more sizes
    monkeypatch.setattr(Binder, "bind_segment", lambda *arguments: plans.append(1) or bind(*arguments))
    assert_agrees(session, model, random_feeds(model) | {"n": np.array(40)}, 1e-4)
    assert len(plans) < 8


def test_counts_of_zero_and_one_need_no_new_plan(monkeypatch):
    """With a plan for each, the 90 classes of a detector would never be done with planning."""
    body = " ".join(
        f"""c{k} = Gather<axis=1>(x, i{k})  m{k} = Greater(c{k}, limit)  n{k} = NonZero(m{k})  t{k} = Transpose(n{k})
        v{k} = GatherND(c{k}, t{k})  s{k} = Shape(v{k})  k{k} = Min(s{k}, most)  b{k}, p{k} = TopK(v{k}, k{k})
        r{k} = GatherND(x, t{k})  g{k} = Gather(r{k}, p{k})"""
        for k in range(4)
    )
    joined = "y = Concat<axis=0>(b0, b1, b2, b3)  z = Concat<axis=0>(g0, g1, g2, g3)"
    columns = {f"i{k}": np.array(k) for k in range(4)}
    model = make_model("(float[6,4] x, float limit) => (y, z)", f"{body} {joined}", most=[3], **columns)
    session = netconv.Session(convert(model))
    assert_agrees(session, model, feeds_of(model, 6, 2))
    monkeypatch.setattr(Binder, "bind_segment", lambda *_: pytest.fail("it planned again"))
    for seed, limit in enumerate([99, 3, 2, 1, 0, -99] * 2):
        assert_agrees(session, model, feeds_of(model, 6, limit, seed))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("boxes", "most", "centred"), [(0, 5, 0), (1, 5, 0), (700, 2**62, 0), (300, 20, 1), (9, 0, 0)])
def test_suppression(boxes, most, centred, family):
    model = make_model(
        "(float[2,N,4] boxes, float[2,3,N] scores, float floor) => (y)",
        f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, floor)",
        most=[most],
        overlap=0.3,
    )
    random = np.random.default_rng(boxes)
    corners, sizes = 10 * random.random((2, boxes, 2)), 2 * random.random((2, boxes, 2)) - 0.2
    feeds = {"boxes": np.float32(np.concatenate([corners, sizes if centred else corners + sizes], -1))}
    feeds["scores"] = np.float32(random.integers(0, 200, (2, 3, boxes)) / 200)  # many are equal
    session = netconv.Session(convert(model), kernel_family=family)
    for floor in (0.5, 2, -1):
        assert_agrees(session, model, feeds | {"floor": np.array(floor, np.float32)})


def test_sequences_and_optionals_go_in_and_out():
    model = make_model(
        "(seq(float[?]) given, optional(float[2]) extra) => (seq(float[?]) y, bool has)",
        "last = SequenceAt(given, end)  twice = Add(last, last)  y = SequenceInsert(given, twice)"
        " has = OptionalHasElement(extra)",
        18,
        end=np.array(-1),
    )
    session, given = netconv.Session(convert(model)), [np.float32([1, 2, 3]), np.float32([4])]
    outputs = session.run({"given": given})
    assert ([part.tolist() for part in outputs["y"]], outputs["has"]) == ([[1, 2, 3], [4], [8]], False)
    assert not np.shares_memory(outputs["y"][0], given[0])
    assert session.run({"given": given, "extra": np.zeros(2, np.float32)})["has"]
    with pytest.raises(netconv.NetconvError, match=r"Layer 'last' \(SequenceAt\): a sequence of 0 has no position -1"):
        session.run({"given": [], "extra": None})


def test_outputs_are_not_overwritten_by_the_next_run():
    model = segmented_model("masked")
    session, feeds = netconv.Session(convert(model)), feeds_of(model, 5, 0)
    first = session.run(feeds)["y"]
    session.run(feeds_of(model, 5, 0, seed=3))
    assert_close(first, run_onnxruntime(model, feeds)["y"])


def test_state_carries_through_segments_and_a_failed_run_leaves_it():
    model = make_model(
        "(float[5] x, int64 at, float[T] past) => (float[] y, float[] present)",
        "m = Greater(x, limit)  kept = Compress(x, m)  present = Concat<axis=0>(past, kept)  y = Gather(present, at)",
        limit=0.0,
    )
    session, expected = netconv.Session(convert(model), state="auto"), []
    for seed in range(4):
        x = random_feeds(model, seed)["x"] + np.float32([9, 0, 0, 0, 0])
        with pytest.raises(netconv.NetconvError, match="out of range"):
            session.run({"x": -x, "at": np.array(99)})
        expected += x[x > 0].tolist()
        assert session.run({"x": x, "at": np.array(-1)}) == {"y": expected[-1]}
        x[:] = 0
        assert session.state()["past"].tolist() == expected


def test_iterations_that_give_different_shapes_are_named():
    model = make_model(
        "(int64 n, bool go) => (y)",
        """y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, int64[?] r) {
            r = Range(zero, i, one)  d = Identity(c) }>""",
        zero=np.array(0),
        one=np.array(1),
    )
    with pytest.raises(netconv.NetconvError, match=r"Layer 'y' \(Loop\): int64\[0\] and int64\[1\] cannot be joined"):
        netconv.Session(convert(model)).run({"n": np.array(3), "go": np.array(True)})
