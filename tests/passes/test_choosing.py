"""Every way of choosing passes and layers."""

import pytest

from netconv import NetconvError
from tests.support.graphs import convert, decisions, make_model, norm_weights, operators

UNTOUCHED, OPTIMIZED = ["Conv", "BatchNormalization+Relu"], ["Conv+Relu"]


def two_blocks():
    body = """["/stem/stem.0/Conv"] a = Conv(x, w1) ["bn1"] b = BatchNormalization(a, gamma, beta, mean, variance)
              ["relu1"] c = Relu(b)
              ["conv[2],x"] d = Conv(c, w2) ["bn2"] e = BatchNormalization(d, gamma, beta, mean, variance)
              ["relu2"] y = Relu(e)"""
    return make_model("(float[N,4,5,5] x) => (float[] y)", body, w1=(4, 4, 1, 1), w2=(4, 4, 1, 1), **norm_weights(4))


@pytest.mark.parametrize("selector", ["/stem/stem.0/Conv", "a", "w1", "stem.0", "stem", "*stem.0*", "re:^/s{1,2}tem"])
def test_kinds_of_selector(selector):
    converted = convert(two_blocks(), disable_fusing=[selector])
    assert operators(converted) == UNTOUCHED + OPTIMIZED
    assert decisions(converted, "fold-bn", "disabled")[0].layers == ("/stem/stem.0/Conv", "bn1")


def test_an_exact_name_wins_over_glob_and_comma():
    assert operators(convert(two_blocks(), disable_fusing=["conv[2],x"])) == OPTIMIZED + UNTOUCHED


@pytest.mark.parametrize("selectors", ["w1,w2", "w1, w2,", "w1,re:w[2]{1,3}"])
def test_lists_of_selectors(selectors):
    assert operators(convert(two_blocks(), disable_fusing=[selectors])) == UNTOUCHED * 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"disable_pass": ["fold-bn"]}, UNTOUCHED * 2),
        ({"disable_pass": ["fold-bn=bn2"]}, OPTIMIZED + UNTOUCHED),
        ({"disable_pass": ["fuse-activation=bn1"]}, ["Conv", "Relu", *OPTIMIZED]),
        ({"disable_pass": ["fold-bn,fuse-activation"]}, ["Conv", "BatchNormalization", "Relu"] * 2),
        ({"passes": ["fold-bn"]}, ["Conv", "Relu"] * 2),
        ({"passes": ["none"], "enable_pass": ["fuse-activation"]}, UNTOUCHED * 2),
    ],
)
def test_choosing_passes(options, expected):
    assert operators(convert(two_blocks(), **options)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable_fusing": ["relu1,rellu2"]}, "no layer matches 'rellu2'. Did you mean 'relu2'"),
        ({"disable_fusing": [""]}, "no layer matches ''"),
        ({"disable_fusing": ["re:("]}, "not a regular expression"),
        ({"disable_pass": ["fold-bn=nothing*"]}, "no layer matches"),
        ({"disable_pass": ["fold_bn"]}, "Did you mean 'fold-bn'"),
        ({"outputs": ["relu3"]}, "Did you mean"),
        ({"input_shape": {"x": [1, 3, 5, 5]}}, r"expects 'x' float32\[N, 4, 5, 5\]"),
    ],
)
def test_what_matches_nothing_is_an_error(options, message):
    with pytest.raises(NetconvError, match=message):
        convert(two_blocks(), **options)


@pytest.mark.parametrize(
    "content", [b'disable_fusing = ["bn1"]\n', b'\xef\xbb\xbf# caf\xc3\xa9\r\ndisable-fusing = "bn1"\r\n']
)
def test_flags_add_to_the_config(content, tmp_path):
    (tmp_path / "c.toml").write_bytes(content)
    converted = convert(two_blocks(), config=tmp_path / "c.toml", disable_pass=["fold-bn=bn2"])
    assert operators(converted) == ["Conv", "BatchNormalization", "Relu", *UNTOUCHED]
    assert converted.source.options == {"disable_fusing": ["bn1"], "disable_pass": ["fold-bn=bn2"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"disable_fusion = []", "Did you mean 'disable_fusing'"),
        (b"passes = 3", "passes: Input should be a valid list"),
        (b"passes = [", "not valid TOML"),
        ("passes = []".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(content, message, tmp_path):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(NetconvError, match=f"c.toml.*{message}"):
        convert(two_blocks(), config=tmp_path / "c.toml")


def test_a_pass_gets_its_options_inside_a_branch_too():
    branches = "then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (n) { n = Neg(x) }"
    model = make_model("(float[2,64] x, bool use) => (y)", f"y = If(use) <{branches}>", w=(64, 64))
    for width in ("int4", "int8"):
        (decision,) = decisions(convert(model, quantize_weights=width), "quantize-weights", "applied")
        assert decision.reason == f"its weights are rounded to {width}"
