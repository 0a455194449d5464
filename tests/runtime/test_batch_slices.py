import pytest

import netconv
from netconv.runtime.compiler import batch_slices
from netconv.runtime.targets import target_of
from tests.support.graphs import checked, make_model, plan_facts, random_feeds, scheduled
from tests.support.random_graphs import RandomGraph
from tests.support.seeds import seeds


@pytest.fixture(autouse=True)
def tiny_cache(monkeypatch):
    monkeypatch.setattr(
        batch_slices, "_CACHED_BYTES_PER_CORE", 4000 // target_of(netconv.runtime.device.devices.find_device()).cores
    )


def test_early_layers_run_in_slices_with_a_shorter_last_one():
    body = """a = Conv<pads=[1,1,1,1]>(x, w) b = Conv(a, v) j = Concat<axis=1>(a, b) p = MaxPool<kernel_shape=[2,2]>(j)
              g = GlobalAveragePool(p) m = Mul(p, g) s = Add(m, k) y = Softmax<axis=0>(s)"""
    source = make_model("(float[7,2,5,5] x) => (float[] y)", body, w=(4, 2, 3, 3), v=(4, 4, 1, 1), k=(7, 8, 1, 1))
    layers = scheduled(checked(source, tolerance=1e-3), random_feeds(source), kernel_family="cpu")
    assert [task.problem.output.shape[0] for task in layers["b"].tasks] == [2, 2, 2, 1]
    assert len(layers["y"].tasks) == 1


def test_the_tensors_inside_a_slice_share_memory():
    def needed(depth):
        body = " ".join(f"t{each + 1} = Conv(t{each}, w)" for each in range(depth))
        source = make_model("(float[6,16,5,5] t0) => (float[] y)", f"{body} y = Relu(t{depth})", w=(16, 16, 1, 1))
        return plan_facts(netconv.Session(checked(source), kernel_family="cpu"), random_feeds(source)).activation_bytes

    assert needed(12) == needed(4)


@pytest.mark.parametrize(
    "tail",
    [
        "t = Transpose<perm=[1,0,2,3]>(a) y = Add(t, a)",
        "t = Slice(a, last, first, zero, last) y = Sub(t, a)",
        "t = ReduceMax<axes=[0]>(a) y = Sub(a, t)",
        "t = Gather(a, order) y = Sub(a, t)",
    ],
)
def test_layers_that_mix_items_are_not_sliced(tail):
    weights = {"last": [-1], "first": [-9], "zero": [0], "order": [3, 2, 1, 0]}
    checked(make_model("(float[4,4,9,9] x) => (float[] y)", f"n = Neg(x) a = Abs(n) {tail}", **weights), passes=[])


@pytest.mark.parametrize("seed", seeds(4, 20))
def test_random_graphs(seed):
    graph = RandomGraph(seed)
    checked(graph.model(), graph.feeds, 1e-4)
