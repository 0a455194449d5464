import pytest

import netconv
from netconv.runtime.device.devices import find_device
from tests.support.control_graphs import ControlGraph
from tests.support.gpus import GPUS, pose_as
from tests.support.graphs import assert_agrees, checked, convert
from tests.support.random_graphs import RandomGraph
from tests.support.seeds import seeds


@pytest.mark.merges
@pytest.mark.parametrize("seed", seeds(3, 2000))
def test_agrees_with_onnxruntime_with_passes_on_and_off(seed):
    graph = RandomGraph(seed)
    model = graph.model()
    checked(model, graph.feeds, 1e-4, **graph.options())
    checked(model, graph.feeds, 1e-4, passes=[])


@pytest.mark.parametrize("block", ["branches", "mixed_conv", "shuffle"])
@pytest.mark.parametrize("seed", seeds(1, 100))
def test_blocks_that_are_rewritten_agree_with_onnxruntime(seed, block):
    graph = RandomGraph(seed, favored=block)
    checked(graph.model(), graph.feeds, 1e-4, **graph.options())


@pytest.mark.parametrize("seed", seeds(len(GPUS), 400))
def test_the_gpu_family_agrees_with_onnxruntime(seed, monkeypatch):
    pose_as(list(GPUS)[seed % len(GPUS)], find_device(), monkeypatch)
    graph = RandomGraph(seed)
    model = graph.model()
    assert_agrees(netconv.Session(convert(model, **graph.options()), kernel_family="gpu"), model, graph.feeds, 1e-4)


@pytest.mark.parametrize("seed", seeds(2, 300))
def test_loops_branches_and_sizes_from_data(seed):
    graph = ControlGraph(seed)
    converted = convert(graph.model, **({"passes": []} if seed % 4 == 3 else {}))
    session = netconv.Session(converted, kernel_family="gpu" if seed % 3 == 2 else "cpu")
    for rows, limit in ((6, 0.05), (6, 9), (1, -0.3), (13, -9), (2, 0.6), (17, 0.2), (6, -0.4)):
        assert_agrees(session, graph.model, graph.feeds(rows, limit), 1e-4)
