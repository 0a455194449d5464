"""A fused group records its kind, older files get one on load, and the runtime does not trust it."""

import json

import numpy as np
import pytest

import netconv
from netconv.ir.fusion import Fusion
from netconv.workflows.conversion.workflow import regroup
from tests.support.graphs import assert_agrees, convert, make_model, random_feeds, scheduled

ATTENTION = "s = MatMul(x, k) p = Softmax(s) y = MatMul(p, v)"
BODIES = {
    "attention": ATTENTION,
    "rms_norm": "s = Mul(x, x) m = ReduceMean<axes=[-1]>(s) r = Sqrt(m) y = Div(x, r)",
    "rotary": "n = Neg(h) c = Concat<axis=-1>(n, h) a = Mul(x, g) b = Mul(c, g) y = Add(a, b)",
    "sequential": "s = MatMul(x, k) y = Relu(s)",
}


def source_of(kind):
    return make_model("(float[2,3,4] x, float[2,3,2] h) => (y)", BODIES[kind], k=(4, 5), v=(5, 4), g=(4,))


def saved(model, folder, **options):
    netconv.save(netconv.convert(model, **options), folder / "m.json")
    return json.loads((folder / "m.json").read_text())


def loaded(document, folder):
    (folder / "m.json").write_text(json.dumps(document))
    return netconv.load(folder / "m.json")


def kinds(model):
    return [group[0].fusion.kind for group in model.all_layers() if len(group) > 1]


def executed(model, feeds):
    return [layer for layer in scheduled(model, feeds).values() if layer.work.status == "EXECUTED"]


@pytest.mark.parametrize("kind", BODIES)
def test_only_a_pattern_needs_version_3(kind, tmp_path):
    document = saved(source_of(kind), tmp_path)
    expected = (1, None) if kind == "sequential" else (3, kind)
    assert (document["version"], document["layers"][0].get("kind")) == expected
    assert kinds(loaded(document, tmp_path)) == [kind]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", BODIES)
def test_a_group_of_an_older_version_gets_its_kind(kind, version, tmp_path):
    source = source_of(kind)
    document = saved(source, tmp_path) | {"version": version}
    document["layers"][0].pop("kind", None)
    model = loaded(document, tmp_path)
    assert kinds(model) == [kind]
    assert len(executed(model, random_feeds(source))) == 1


def test_a_group_in_a_branch_gets_its_kind_too(tmp_path):
    body = f"z = If(use) <then_branch = a () => (y) {{ {ATTENTION} }}, else_branch = b () => (n) {{ n = Neg(x) }}>"
    document = saved(make_model("(float[2,3,4] x, bool use) => (z)", body, k=(4, 5), v=(5, 4)), tmp_path)
    assert document["version"] == 3
    assert document["layers"][0]["options"]["then_branch"]["layers"][0].pop("kind") == "attention"
    assert kinds(loaded(document | {"version": 2}, tmp_path)) == ["attention"]


@pytest.mark.parametrize(("kind", "claimed"), [(a, b) for a in BODIES for b in BODIES if a != b])
def test_a_group_that_is_not_of_its_kind_is_split_with_a_reason(kind, claimed, tmp_path):
    source = source_of(kind)
    document = saved(source, tmp_path) | {"version": 3}
    document["layers"][0]["kind"] = claimed
    model = loaded(document, tmp_path)
    feeds = random_feeds(source)
    assert_agrees(netconv.Session(model), source, feeds)
    assert any("not fused" in layer.reason for layer in executed(model, feeds))


def test_the_pass_and_the_runtime_refuse_a_group_for_the_same_reason(tmp_path):
    source = make_model("(float[1,4] x, float[3,5] wide) => (y)", "s = MatMul(x, k) y = Add(s, wide)", k=(4, 5))
    document = saved(source, tmp_path)
    (declined,) = [decision for decision in document["decisions"] if decision["pass"] == "fuse-residual"]
    product, addition = document["layers"]
    model = loaded(document | {"layers": [product | {"fused": [addition]}]}, tmp_path)
    feeds = random_feeds(source)
    assert_agrees(netconv.Session(model), source, feeds)
    assert scheduled(model, feeds)["y"].reason == f"not fused at this size: {declined['reason']}"


def test_a_quantized_group_records_its_head():
    body = "w = DequantizeLinear(stored, scale) y = MatMul(x, w)"
    source = make_model("(float[2,64] x) => (y)", body, stored=np.ones((64, 32), np.int8), scale=0.5)
    for model in (netconv.convert(source), convert(source)):
        assert [node.fusion for node in model.graph.nodes] == [Fusion("sequential", "y")] * 2


def test_regrouping_forgets_the_earlier_groups():
    model = netconv.convert(source_of("attention"))
    assert [node.fusion for node in regroup(model, ["fuse-attention"]).graph.nodes] == [None] * 3
    assert kinds(model) == ["attention"]
