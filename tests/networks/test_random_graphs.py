import pytest

from tests.support.graphs import checked
from tests.support.random_graphs import RandomGraph


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed >= 40 else ()) for seed in range(2000)]
)
def test_agrees_with_onnxruntime_with_passes_on_and_off(seed):
    graph = RandomGraph(seed)
    model = graph.model()
    checked(model, graph.feeds, 1e-4, **graph.options())
    checked(model, graph.feeds, 1e-4, passes=[])
