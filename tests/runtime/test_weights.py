"""Weights are held once."""

import copy
import weakref

import numpy as np
import pytest

import netconv
from netconv.ir.copying import copy_model
from netconv.kernels.core.view import View
from netconv.runtime.compiler.ownership import hand_over
from tests.support.graphs import assert_agrees, convert, decisions, make_model, plan_facts, random_feeds
from tests.support.small_decoder import empty_caches, small_decoder, step_feeds

NETWORK = make_model(
    "(float[N,3,S,S] x) => (y)",
    """a = Conv<strides=[2,2]>(x, stem) b = Conv<group=4, strides=[2,2]>(a, grouped) c = Conv<group=52>(b, depthwise)
    p = GlobalAveragePool(c) f = Flatten(p) g = Gemm<transB=1>(f, dense) y = MatMul(g, last)""",
    stem=(44, 3, 3, 3),
    grouped=(52, 11, 3, 2),
    depthwise=(52, 1, 5, 5),
    dense=(67, 52),
    last=(67, 35),
)
TIED = small_decoder(vocabulary=601, width=440)
TIED_FEEDS = [step_feeds(length, 0) | empty_caches(width=440) for length in (1, 13)]


def test_a_session_leaves_the_callers_model_as_it_is(device):
    model = convert(NETWORK)
    arrays = model.constants()
    before = {name: values.copy() for name, values in arrays.items()}
    for family in ("cpu", "gpu"):
        session = netconv.Session(model, device=device.index, kernel_family=family)
        assert_agrees(session, NETWORK, random_feeds(NETWORK, N=2, S=33))
        for name, values in model.constants().items():
            assert values is arrays[name]
            np.testing.assert_array_equal(values, before[name], strict=True)


def test_a_session_keeps_no_array_of_a_model_that_the_caller_has_dropped(device, monkeypatch):
    """The GPU family's packing cannot be undone, so there the session needs the arrays."""
    monkeypatch.setattr("netconv.runtime.compiler.compiler._WORTH_COLLECTING", 0)
    model = convert(NETWORK)
    arrays = [weakref.ref(values) for values in model.constants().values()]
    session = netconv.Session(model, device=device.index, kernel_family="cpu")
    del model
    assert_agrees(session, NETWORK, random_feeds(NETWORK, N=2, S=33))
    assert not any(array() is not None for array in arrays)


def test_a_model_that_is_handed_over_stays_whole(device):
    model = hand_over(convert(NETWORK))
    before = {name: values.copy() for name, values in model.constants().items()}
    arrays = [weakref.ref(values) for values in model.constants().values()]
    for family in ("cpu", "gpu", "cpu"):
        session = netconv.Session(model, device=device.index, kernel_family=family)
        assert_agrees(session, NETWORK, random_feeds(NETWORK, N=2, S=33))
        assert not any(array() is not None for array in arrays)
        for name, values in model.constants().items():
            np.testing.assert_array_equal(values, before[name], strict=True)


def test_a_copy_after_a_run():
    netconv.Session(model := hand_over(convert(NETWORK))).run(feeds := random_feeds(NETWORK, N=1, S=33))
    assert_agrees(netconv.Session(copy_model(model)), NETWORK, feeds)


def test_saving_after_a_run_gives_the_same_bytes(tmp_path):
    netconv.save(model := hand_over(convert(NETWORK)), tmp_path / "before.json")
    netconv.Session(model).run(random_feeds(NETWORK, N=1, S=33))
    netconv.save(copy.deepcopy(model), tmp_path / "after.json")
    assert (tmp_path / "before.h5").read_bytes() == (tmp_path / "after.h5").read_bytes()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-2)])
def test_tied_embeddings_are_stored_once(precision, tolerance):
    model = convert(TIED)
    assert "head" not in model.constants()
    session, tables = netconv.Session(model, kernel_family="cpu", precision=precision), {}
    for feeds in TIED_FEEDS:
        assert_agrees(session, TIED, feeds, tolerance)
        launches = [launch for task in plan_facts(session, feeds).schedule.tasks for launch in task.launches]
        views = [view for launch in launches for view in launch.arguments if isinstance(view, View)]
        tables |= {view.storage.key: view.storage.nbytes for view in views if view.storage.size >= 601 * 440}
    assert list(tables.values()) == [601 * 440 * (2 if precision == "fp16" else 4)]
    assert_agrees(netconv.Session(model, kernel_family="gpu", precision=precision), TIED, TIED_FEEDS[1], tolerance)


def test_tying_has_a_switch_and_needs_equal_bits():
    assert decisions(convert(TIED, disable_fusing=["logits"]), "tie-weights", "disabled")
    other = copy.deepcopy(TIED)
    head = next(tensor for tensor in other.graph.initializer if tensor.name == "head")
    head.raw_data = head.raw_data[:-1] + bytes([head.raw_data[-1] ^ 128])
    assert "head" in convert(other).constants()
