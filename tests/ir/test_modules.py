import random

import onnx
import pytest

import netconv
from netconv.analysis.modules import cut, layer_modules, module_tree
from tests.support.graphs import make_model


def chain(names, scopes=()):
    """Converts a chain of layers, whose operators are the ends of their names."""
    body = " ".join(f"t{i + 1} = {name.rpartition('/')[2].partition('_')[0]}(t{i})" for i, name in enumerate(names))
    source = make_model(f"(float[2] t0) => (float[2] t{len(names)})", body)
    for node, name in zip(source.graph.node, names, strict=True):
        node.name = name
    for node, scope in zip(source.graph.node, scopes, strict=False):
        onnx.helper.set_metadata_props(node, {"pkg.torch.onnx.name_scopes": repr(["", scope, "call"])})
    return netconv.convert(source)


def test_paths_come_from_both_exporters_and_from_tensorflow():
    model = chain(["Sin_0", "/body/body.0/act/Cos", "net/block_1/act/Tanh", "/Exp", "Sin_1"], scopes=["stem.act"])
    assert list(layer_modules(model).values()) == ["stem.act", "body.0.act", "net.block_1.act", "", ""]


def test_a_model_without_module_names_is_one_row():
    model = chain(["Sin_0", "Cos_1"])
    tree = module_tree(model, model.source_layers)
    assert tree.children == ()
    assert cut(tree, 5) == [tree]


def test_blocks_that_are_built_alike_form_a_run():
    names = ["/net/embed/Exp", "/net/h.0/Abs"]  # the first block computes something for all
    names += [f"/net/h.{i}/{part}" for i in range(3) for part in ("attn/Sin", "mlp/Cos")]
    names += ["/net/h.3/attn/Tanh", "/net/h.3/mlp/Cos", "/net/Neg"]
    tree = module_tree(chain(names), names)
    rows = ["net.embed", "net.h.0-2 (3 blocks)", "net.h.3", "net (other layers)"]
    assert [row.label for row in cut(tree, 4)] == rows
    rows[2:3] = ["net.h.3.attn", "net.h.3.mlp"]
    assert [row.label for row in cut(tree, 9, {"/net/h.3/mlp/Cos": 1.0})] == rows


def test_a_wide_module_shows_its_costliest_children():
    names = [f"net/part_{i}/Sin" for i in range(30)]
    rows = cut(module_tree(chain(names), names), 3, {names[20]: 5, names[7]: 3, names[1]: 1})
    assert [row.label for row in rows] == ["net.part_7", "net.part_20", "net (other layers)"]


@pytest.mark.parametrize("seed", range(10))
def test_a_cut_has_each_layer_once(seed):
    rng = random.Random(seed)
    scopes = ["a", "ab", "b.0", "b.1", "0", "1", ".", ""]
    names = ["/".join([*rng.choices(scopes, k=rng.randrange(5)), f"Sin_{i}"]) for i in range(40)]
    tree = module_tree(chain(names), names)
    for rows in (1, 2, 5, 20):
        chosen = cut(tree, rows, {name: rng.random() for name in names})
        assert len(chosen) <= rows
        assert sorted(name for row in chosen for name in row.layers) == sorted(names)
