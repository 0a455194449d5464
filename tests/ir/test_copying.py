"""A copy is the same model, and whatever only reads a model leaves it as it was."""

import numpy as np
import onnx
import pytest

import netconv
from netconv.data.folders import FolderReader
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.copying import copy_model
from netconv.runtime.compiler.rebatching import rebatched
from netconv.workflows.conversion.summary import describe
from netconv.workflows.conversion.workflow import regroup
from tests.support.graphs import convert, make_model

# It has a fused group, an in-place Concat, and a constant that holds the batch size.
SOURCE = make_model(
    "(float[1,3,4,4] x) => (float[] y)",
    "a = Conv(x, w) r = Relu(a) b = Conv(x, v) c = Concat<axis=1>(r, b) d = Conv(c, u) y = Reshape(d, flat)",
    w=(4, 3, 1, 1),
    v=(4, 3, 1, 1),
    u=(2, 8, 1, 1),
    flat=[1, 32],
)
AT_THREE = {"x": (3, 3, 4, 4)}


@pytest.fixture
def model(tmp_path):
    onnx.save(SOURCE, tmp_path / "m.onnx")
    return netconv.convert(tmp_path / "m.onnx")


@pytest.fixture
def state_of(tmp_path):
    def state_of(model):
        netconv.save(model, tmp_path / "state.json")
        tensors = [(t.name, t.dtype, t.shape, sorted(node.name for node in t.outputs)) for t in model.tensors()]
        weights = {name: values.tolist() for name, values in model.constants().items()}
        return (tmp_path / "state.json").read_text(), tensors, weights

    return state_of


def test_a_copy_shares_the_arrays_and_nothing_that_can_change(model, state_of):
    twin = copy_model(model)
    assert state_of(twin) == state_of(model)
    assert all(np.shares_memory(values, twin.constants()[name]) for name, values in model.constants().items())
    assert not {*map(id, [*model.graph.nodes, *model.tensors()])} & {*map(id, [*twin.graph.nodes, *twin.tensors()])}
    assert not [
        name for name, part in vars(model).items() if isinstance(part, list | dict | set) and part is vars(twin)[name]
    ]
    nodes = {node.name: node for node in twin.graph.nodes}
    assert twin.group(nodes["r"]) == [nodes["a"], nodes["r"]]
    assert {home.concat for home in twin.placement.homes.values()} == {nodes["c"]}


def test_a_long_chain_is_copied():
    body = " ".join(f"t{number + 1} = Neg(t{number})" for number in range(1500))
    model = convert(make_model("(float[1] t0) => (float[] y)", f"{body} y = Relu(t1500)"), passes=[])
    assert len(copy_model(model).graph.nodes) == 1501


def test_nothing_is_copied_if_the_batch_stays(model):
    assert rebatched(model, {"x": (1, 3, 4, 4)}) is model
    assert gather_inputs(model, InputRequest(batch=1))[0] is model


def folder_reader(model, folder):
    (folder / "items").mkdir()
    np.save(folder / "items" / "a.npy", np.zeros((3, 4, 4), np.float32))
    return FolderReader(model, folder / "items", InputRequest(batch=3))


READERS = {
    "rebatched": lambda model, _: rebatched(model, AT_THREE).graph.outputs[0].shape[0] == 3,
    "gather_inputs": lambda model, _: gather_inputs(model, InputRequest(batch=3))[0].graph.inputs[0].shape[0] == 3,
    "FolderReader": lambda model, folder: folder_reader(model, folder).fixed_size == 3,
    "describe": lambda model, _: describe(model, {}, 3)["layers"][-1]["shape"] == (3, 32),
    "validate": lambda model, _: netconv.validate(model, batch=3, per_layer=True).passed,
    "regroup": lambda model, _: not {*regroup(model, ["fuse-activation"]).graph.nodes} & {*model.graph.nodes},
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_leaves_the_model_unchanged(reader, model, state_of, tmp_path):
    before = state_of(model)
    assert READERS[reader](model, tmp_path)
    assert state_of(model) == before


def test_a_refused_batch_leaves_the_model_unchanged(state_of):
    body = "r = Reshape(x, rows) y = Softmax<axis=0>(r)"
    model = convert(make_model("(float[2,2,3] x) => (float[] y)", body, rows=[2, 6]))
    before = state_of(model)
    with pytest.raises(netconv.NetconvError, match="from 2 to 4"):
        rebatched(model, {"x": (4, 2, 3)})
    assert state_of(model) == before
