"""Local functions, subgraphs and old opsets, in the runtime and written back as ONNX."""

import numpy as np
import onnx
import onnx.parser
import pytest

import netconv
from tests.support.graphs import assert_close, make_model, random_feeds, run_onnxruntime

X = np.array([[0, -1, 2], [3, 9, -4]], np.float32)


def with_functions(body, *functions, opset=18):
    """Each function is its opset and its text."""
    main = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> g (float[2,3] x) => (float[?,?] y) {{ {body} }}'
    texts = (f'<domain: "own", opset_import: ["": {version}, "own": 1]> {text}' for version, text in functions)
    return onnx.parser.parse_model("\n".join([main, *texts]))


@pytest.fixture
def assert_gives(tmp_path):
    def check(model, feeds, expected):
        onnx.save(model, tmp_path / "m.onnx")
        converted = netconv.convert(tmp_path / "m.onnx")
        netconv.save(converted, tmp_path / "m.json")
        netconv.save(converted, tmp_path / "out.onnx")
        onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
        assert_close(netconv.Session(netconv.load(tmp_path / "m.json")).run(feeds)["y"], expected)
        assert_close(run_onnxruntime(onnx.load(tmp_path / "out.onnx"), feeds)["y"], expected)

    return check


LEAKY = (18, "leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")
PASSING_ON = (18, "outer <given> (a) => (b) { b = own.leaky<slope: float = @given>(a) }")
IN_A_BRANCH = (
    18,
    """choose <slope: float = 0.5> (a) => (b) { c = Constant<value=bool{1}>()
       b = If(c) <then_branch = t () => (float[2,3] p) { p = LeakyRelu<alpha: float = @slope>(a) },
                  else_branch = e () => (float[2,3] q) { q = Neg(a) }> }""",
)


@pytest.mark.parametrize(
    ("call", "slope"),
    [
        ("leaky", 0.5),
        ("leaky<slope=0.25>", 0.25),
        ("outer", 0.5),
        ("outer<given=0.125>", 0.125),
        ("choose", 0.5),
        ("choose<slope=2.0>", 2),
    ],
)
def test_a_function_s_default_attribute(call, slope, assert_gives):
    model = with_functions(f"y = own.{call}(x)", LEAKY, PASSING_ON, IN_A_BRANCH)
    assert_gives(model, {"x": X}, np.where(X < 0, X * slope, X))


def test_omitted_inputs_and_an_input_that_is_returned(assert_gives):
    function = (18, "bound (a, low, high) => (b, a) { b = Clip(a, low, high) }")
    model = with_functions(
        'k = Constant<value_float=1.0>() c, d = own.bound(x, "", k) e = own.bound(d) y = Add(c, e)', function
    )
    assert_gives(model, {"x": X}, np.minimum(X, 1) + X)


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (16, "b = Relu(a)", np.maximum(X, 0)),
        (11, "b = ReduceSum<axes=[0]>(a)", X.sum(0, keepdims=True)),
        (11, "b = Softmax<axis=0>(a)", np.exp(X) / np.exp(X).sum()),
        (23, "b = RMSNormalization(a, a)", X * X / np.sqrt((X * X).mean(1, keepdims=True) + 1e-5)),
    ],
)
def test_a_function_at_another_opset_than_its_model(opset, body, expected, assert_gives):
    assert_gives(with_functions("y = own.f(x)", (opset, f"f (a) => (b) {{ {body} }}")), {"x": X}, expected)


def branching(then, otherwise, opset, **weights):
    body = f"""y = If(c) <then_branch = a () => (float[2,4,2] p) {{ {then} }},
                          else_branch = b () => (float[2,4,2] p) {{ {otherwise} }}>"""
    return make_model("(float[2,4,2] x, bool c) => (float[2,4,2] y)", body, opset, **weights)


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize(
    ("opset", "then", "otherwise"),
    [
        (13, "t = Neg(x) p = Abs(t)", "t = Constant<value=int64[3]{2,4,2}>() p = Reshape(x, t)"),
        (13, "t = Constant<value_float=2.0>() p = Mul(x, t)", "t = Constant<value_float=3.0>() p = Mul(x, t)"),
        (18, "p = GroupNormalization<num_groups=2>(x, g, b)", "p = Neg(x)"),
        (11, "p = Softmax(x)", "t = Pad(x, none) p = LogSoftmax<axis=0>(t)"),
        (9, "p = Clip<min=0.0>(x)", 'p = Upsample<mode="linear">(x, ones)'),
    ],
)
def test_branches_with_shared_names_and_old_operators(opset, then, otherwise, condition, assert_gives):
    model = branching(then, otherwise, opset, g=[2.0, 3], b=[0.0, 1], none=[0] * 6, ones=[1.0, 1, 1])
    feeds = random_feeds(model) | {"c": np.array(condition)}
    assert_gives(model, feeds, run_onnxruntime(model, feeds)["y"])


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Add<broadcast=1, axis=0>(x, k)", X + np.float32([[2], [3]])),
        (4, "y = Reshape<shape=[3,2]>(x)", X.reshape(3, 2)),
        (1, "y = Concat(x, x)", np.hstack([X, X])),
        (9, "v, i = TopK<k=1>(x) y = Identity(v)", X.max(1, keepdims=True)),
        (11, "y, b, c = Split<axis=1>(x)", X[:, :1]),
        (7, "o, y = Dropout<ratio=0.3>(x)", np.ones_like(X)),
    ],
)
def test_operators_of_the_oldest_opsets(opset, body, expected, assert_gives):
    assert_gives(make_model("(float[2,3] x) => (float[?,?] y)", body, opset, k=[2.0, 3]), {"x": X}, expected)


def test_an_operator_that_onnx_infers_no_shape_for(assert_gives):
    model = make_model("(float[2,2,2,2] x) => (float[2,2,2,2] y)", "y = MeanVarianceNormalization(x)", 13)
    assert_gives(model, feeds := random_feeds(model), run_onnxruntime(model, feeds)["y"])
