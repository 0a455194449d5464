"""The passes inside branches and loops, and an If whose condition is known."""

import numpy as np
import onnx
import pytest

import netconv
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    checked,
    convert,
    decisions,
    make_model,
    norm_weights,
    operators,
    random_feeds,
    run_onnxruntime,
)

WEIGHTS = {"w": (3, 3, 1, 1), **norm_weights(3), "yes": True, "three": 3}
FOLDABLE = "[conv] c = Conv({}, w) [norm] n = BatchNormalization(c, gamma, beta, mean, variance) p = Identity(n)"


def branching(condition, then, otherwise="p = Conv(x, w)"):
    return f"""y = If({condition}) <then_branch = a () => (float[] p) {{ {then} }},
                                    else_branch = b () => (float[] p) {{ {otherwise} }}>"""


def inner_operators(converted):
    return [operation.op for operation in converted.operations()]


def exported(model, folder, **options):
    onnx.save(model, folder / "m.onnx")
    netconv.save(netconv.convert(folder / "m.onnx", **options), folder / "out.onnx")
    return onnx.load(folder / "out.onnx")


def test_a_fold_in_one_branch_leaves_the_weights_of_the_other():
    model = make_model("(float[1,3,2,2] x, bool go) => (float[] y)", branching("go", FOLDABLE.format("x")), **WEIGHTS)
    converted = convert(model)
    assert (inner_operators(converted), converted.folded) == (["If", "Conv", "Conv"], {"conv": ["norm"]})
    for go in (True, False):
        assert_agrees(netconv.Session(converted), model, random_feeds(model) | {"go": np.array(go)})
    assert "BatchNormalization" in inner_operators(convert(model, disable_pass=["fold-bn=norm"]))


@pytest.mark.parametrize("opset", [None, "source"])
def test_a_loop_s_body_is_optimized(opset, tmp_path):
    body = f"""y, all = Loop(three, yes, x) <body = g (int64 i, bool go, float[1,3,2,2] v)
               => (bool on, float[1,3,2,2] p, float[1,3,2,2] q)
               {{ on = Identity(go) {FOLDABLE.format("v")} dead = Neg(v) q = Clip<min=0.0>(v) }}> z = Conv(y, w)"""
    model = make_model("(float[1,3,2,2] x) => (float[1,3,2,2] z, float[3,1,3,2,2] all)", body, 10, **WEIGHTS)
    written, feeds = exported(model, tmp_path, opset=opset), random_feeds(model)
    onnx.checker.check_model(written, full_check=True)
    assert [node.op_type for node in written.graph.node[0].attribute[0].g.node] == ["Identity", "Conv", "Clip"]
    for name, expected in run_onnxruntime(model, feeds).items():
        assert_close(run_onnxruntime(written, feeds)[name], expected)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [("k = Identity(yes)", ["Conv"]), ("s = Shape(x) r = Size(s) k = Equal(r, three)", ["Neg"])],
)
def test_an_if_whose_condition_is_known_disappears(condition, expected):
    body = f"{condition} {branching('k', FOLDABLE.format('x'), 'p = Neg(x)')}"
    converted = checked(make_model("(float[N,3,2,2] x) => (float[] y)", body, **WEIGHTS))
    assert operators(converted) == expected
    assert decisions(converted, "inline-if", "applied")[0].layers == ("y",)


def test_a_branch_that_returns_an_outer_tensor_a_constant_and_one_value_twice():
    outputs = "(float[] p, float[] q, float[] r, float[] s)"
    then = f"a () => {outputs} {{ p = Identity(x) q = Identity(k) r = Neg(x) s = Identity(r) }}"
    signature = "(float[2] x) => (float[] e, float[] f, float[] g, float[] h)"
    model = make_model(
        signature, f"e, f, g, h = If(yes) <then_branch = {then}, else_branch = {then}>", k=(2,), yes=True
    )
    assert "If" not in operators(checked(model))
    checked(model, disable_pass=["inline-if"])


def test_constants_that_fail_in_a_branch_that_is_not_taken():
    body = branching("go", "p = Neg(x)", "t = Gather(k, three) p = Add(x, t)")
    model = make_model("(float[2] x, bool go) => (float[] y)", body, k=(2,), three=3)
    checked(model, {"x": np.ones(2, np.float32), "go": np.array(True)})


def test_large_weights_that_both_branches_read_are_not_copied():
    both = "t = Transpose(w) p = MatMul(x, t)"
    converted = convert(
        make_model("(float[1,200] x, bool go) => (float[] y)", branching("go", both, both), w=(200, 200))
    )
    assert sum(values.size for values in converted.constants().values()) == 200 * 200
