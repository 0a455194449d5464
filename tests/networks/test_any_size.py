"""Random graphs with dynamic sizes, each at many sizes in one session."""

import contextlib
import random

import pytest

import netconv
from netconv.runtime.device.devices import find_device
from tests.support.gpus import GPUS, pose_as
from tests.support.graphs import assert_close, convert, run_onnxruntime
from tests.support.random_graphs import RandomGraph
from tests.support.seeds import seeds
from tests.support.sequence_graphs import SequenceGraph

EDGES = [0, 1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65]


def session_of(converted, seed, monkeypatch):
    if seed % 4 < 3:
        return netconv.Session(converted)
    pose_as(list(GPUS)[seed % len(GPUS)], find_device(), monkeypatch)
    return netconv.Session(converted, kernel_family="gpu")


def compare(session, model, feeds):
    """Whether ONNX Runtime takes the sizes. If it does not, netconv must only survive them."""
    expected = None
    with contextlib.suppress(Exception):  # its errors share no base class
        expected = run_onnxruntime(model, feeds)
    if expected is None:
        with contextlib.suppress(netconv.NetconvError):
            session.run(feeds)
        return False
    try:
        outputs = session.run(feeds)
    except netconv.NetconvError as error:
        # Engines differ on a window that is larger than the image.
        if "larger than the padded input" in str(error) or "disagree on the divisor" in str(error):
            return False
        raise
    for name, actual in outputs.items():
        assert_close(actual, expected[name], 1e-4)
    return True


@pytest.mark.parametrize("seed", seeds(3, 400))
def test_sequences(seed, monkeypatch):
    graph, pick = SequenceGraph(seed), random.Random(seed).choice
    session = session_of(convert(graph.model), seed, monkeypatch)
    sizes = [(1, pick([5, 16, 40]), pick([5, 16, 23])), (1, 150, 97), (1, 2, 3), (1, 1, 1), (1, 0, 4), (0, 4, 4)]
    sizes += [(pick([1, 1, 2, 3, 4]), pick(EDGES), pick(EDGES[1:])) for _ in range(10)]
    assert sum(compare(session, graph.model, graph.feeds(*size)) for size in sizes) >= 3


@pytest.mark.parametrize("seed", seeds(2, 400))
def test_images(seed, monkeypatch):
    graph, pick = RandomGraph(seed), random.Random(seed).choice
    model, (batch, channels, height, width) = graph.model(dynamic_axes=(0, 2, 3)), graph.feeds["x"].shape
    session = session_of(convert(model, **graph.options()), seed, monkeypatch)
    assert compare(session, model, graph.feeds)
    sizes = [(batch, 37, 50), (batch, height + 1, width), (batch, height, width + 3)]
    if all(node.op_type != "ReduceMean" for node in model.graph.node):  # ONNX defines no mean of nothing
        sizes.append((0, height, width))
    sizes += [(pick([1, 2, 3, 4]), pick([height, *EDGES[1:15]]), pick([width, *EDGES[1:15]])) for _ in range(8)]
    for batch, height, width in sizes:
        compare(session, model, {"x": graph.normal(batch, channels, height, width)})
    assert compare(session, model, graph.feeds)
