"""What a size that was never seen costs."""

import numpy as np
import pytest

import netconv
from netconv.analysis.binding import Binder
from netconv.runtime.device.devices import Device
from tests.support.graphs import assert_agrees, convert, make_model, random_feeds
from tests.support.leaks import assert_nothing_piles_up
from tests.support.small_decoder import PAIRS, empty_caches, small_decoder, step_feeds

DECODER = small_decoder()
IMAGES = make_model(
    "(float[N,3,H,W] x) => (y)",
    "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) y = Resize(p, , s)",
    w=(8, 3, 3, 3),
    s=[1.0, 1.0, 2.0, 2.0],
)


def forbid_planning(monkeypatch):
    for holder, name in ((Binder, "bind_segment"), (Device, "allocate")):
        monkeypatch.setattr(holder, name, lambda *_, name=name, **__: pytest.fail(f"it called {name}"))


def test_text_of_new_lengths(monkeypatch):
    session = netconv.Session(convert(DECODER), kernel_family="cpu")  # a GPU chooses other tiles for short texts
    session.run(step_feeds(100, 0) | empty_caches())
    forbid_planning(monkeypatch)
    for length in (2, 3, 16, 17, 64, 99):
        assert_agrees(session, DECODER, step_feeds(length, 0) | empty_caches())


def test_images_of_new_sizes(monkeypatch):
    session = netconv.Session(convert(IMAGES))
    session.run(random_feeds(IMAGES, N=1, H=50, W=61))
    forbid_planning(monkeypatch)
    for height, width in ((16, 16), (17, 48), (50, 33), (31, 31)):
        assert_agrees(session, IMAGES, random_feeds(IMAGES, N=1, H=height, W=width))


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_layers_of_new_lengths(op, gates, family, monkeypatch):
    model = make_model(
        "(float[T,3,4] x, int32[3] lengths) => (y, h)",
        f'y, h = {op}<hidden_size=5, direction="bidirectional">(x, w, r, , lengths)',
        w=(2, 5 * gates, 4),
        r=(2, 5 * gates, 5),
    )
    monkeypatch.setattr("netconv.runtime.compiler.input_sizes.MOST_FIXED_BATCHES", 0)  # time is the first axis here
    session = netconv.Session(convert(model), kernel_family=family)
    for steps in (20, 2, 7, 19):
        assert_agrees(session, model, random_feeds(model, T=steps) | {"lengths": np.int32([steps, 1, steps - 1])}, 1e-4)
        forbid_planning(monkeypatch)


def test_steps_of_a_decoder(monkeypatch):
    session = netconv.Session(convert(DECODER), state=PAIRS)
    session.run(step_feeds(70, 0))
    session.run(step_feeds(1, 70))
    forbid_planning(monkeypatch)
    for past in range(71, 120):
        session.run(step_feeds(1, past))
    monkeypatch.undo()
    assert {value.shape[2] for value in session.state().values()} == {120}


def test_an_empty_input_is_not_resized_to_something():
    model = make_model("(float[N,1,2,2] x) => (y)", "y = Resize(x, , , sizes)", sizes=[1, 1, 4, 4])
    with pytest.raises(netconv.NetconvError, match="empty tensor"):
        netconv.Session(convert(model)).run({"x": np.zeros((0, 1, 2, 2), np.float32)})


def test_earlier_results_stay_as_they_were():
    session = netconv.Session(convert(IMAGES))
    feeds = random_feeds(IMAGES, N=1, H=8, W=8)
    given, first = feeds["x"].copy(), session.run(feeds)["y"]
    kept = first.copy()
    session.run(random_feeds(IMAGES, seed=2, N=1, H=8, W=8))
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(feeds["x"], given)


def many_shapes():
    session = netconv.Session(convert(IMAGES))
    shapes = np.random.default_rng(0).permutation([(1, 3, h, w) for h in range(16, 64) for w in range(16, 64)]).tolist()
    for part in (shapes[:300], shapes[300:]):
        for shape in part:
            session.run({"x": np.ones(shape, np.float32)})
        yield


def test_2000_shapes_leave_memory_flat():
    assert_nothing_piles_up(many_shapes)
