"""`validate --torch` with programs whose arguments are more than a row of tensors."""

import onnx
import pytest
import torch

from tests.support.graphs import make_model


class Keywords(torch.nn.Module):
    def forward(self, x, gain=None, unused=None, *, Offset=None):
        return x * gain - Offset


class Nested(torch.nn.Module):
    def forward(self, pair, times, parts, mode="add", nothing=None):
        return (pair[0] * times + parts["b"] if mode == "add" else pair[0]) * pair[1] - parts["a"]


def example(*shape):
    return torch.randn(shape or (2, 3))


@pytest.fixture
def validate(cli, tmp_path):
    def validate(program, inputs, body, *flags, status=0, **weights):
        torch.export.save(program, tmp_path / "m.pt2")
        declared = ", ".join(name if " " in name else f"float[N,3] {name}" for name in inputs)
        onnx.save(make_model(f"({declared}) => (float[] y)", body, **weights), tmp_path / "m.onnx")
        return cli("validate", tmp_path / "m.onnx", "--torch", tmp_path / "m.pt2", *flags, status=status)

    return validate


@pytest.fixture(scope="module")
def keywords():
    return torch.export.export(Keywords(), (example(),), {"Offset": example(), "unused": example(), "gain": example()})


@pytest.mark.parametrize(
    "inputs", ["x Offset unused gain", "gain unused Offset x", "x gain Offset", "data gain Offset"]
)
def test_keywords_take_the_inputs_of_their_names(inputs, keywords, validate):
    first = "data" if "data" in inputs else "x"
    finished = validate(keywords, inputs.split(), f"m = Mul({first}, gain) y = Sub(m, Offset)", "--batch", 5)
    assert ("PASS" in finished.out, finished.err) == (True, "")


def test_swapped_keywords_fail(keywords, validate):
    finished = validate(keywords, ["x", "gain", "Offset"], "m = Mul(x, Offset) y = Sub(m, gain)", status=1)
    assert "FAIL" in finished.out


def test_keywords_under_other_names_go_in_order_with_a_notice(keywords, validate):
    finished = validate(keywords, "abc", "m = Mul(a, c) y = Sub(m, b)")
    assert "keyword 'offset', so it gets 'b'" in finished.err


def test_keywords_under_other_names_are_told_apart_by_shape(validate):
    program = torch.export.export(Keywords(), (example(),), {"Offset": example(2, 1), "gain": example()})
    assert "PASS" in validate(program, ["a", "b", "float[N,1] c"], "m = Mul(a, b) y = Sub(m, c)", "--batch", 3).out


def test_containers_and_constants(validate):
    arguments = (example(), example()), 3, {"b": example(), "a": example()}
    program = torch.export.export(Nested(), arguments, {"nothing": None, "mode": "add"})
    body = "m = Mul(p, three) s = Add(m, r) t = Mul(s, q) y = Sub(t, u)"
    assert "PASS" in validate(program, "pqru", body, three=3.0).out


def test_other_inputs_than_the_models_are_listed(keywords, validate):
    assert "takes the inputs 'x', 'offset', 'unused', 'gain'" in validate(keywords, "x", "y = Neg(x)", status=2).err
