"""What holds for the kernels' sources before any driver sees them: their compute type and their versions."""

import re

import pytest

from netconv.ir.types import FLOAT32, FLOAT64
from netconv.kernels.core import variant as variant_module
from netconv.kernels.core.expressions import EXPRESSIONS
from netconv.kernels.core.formula import Output, literal, times
from netconv.kernels.core.target import Target
from netconv.kernels.core.templates import template_texts
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.kernels.registry import VARIANTS

CPU = Target("cpu", 8, 2)


def test_every_floating_point_literal_of_an_expression_has_the_compute_type():
    """A bare literal would be a double in a float32 kernel, and a suffixed one would lose digits in a float64 one."""
    for key, row in EXPRESSIONS.items():
        assert not re.search(r"\d\.|\.\d|\bfloat\b", re.sub(r"REAL\([\d.]+\)", "", row.code)), key


@pytest.mark.parametrize(
    ("dtype", "computes", "expected"), [(FLOAT32, True, False), (FLOAT64, True, True), (FLOAT64, False, False)]
)
def test_a_launch_uses_float64_only_if_it_computes_on_it(dtype, computes, expected):
    x = View.empty((5,), dtype)
    launch = elementwise(Output(View.empty((5,), dtype), times(x, literal(0.1, dtype)) if computes else x), CPU)
    assert launch.uses_float64 == expected
    assert ("double" in launch.source) == expected


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("gemm_dots.cl", {"gemm_dots"}),
        ("pool_window.cl", {"pool", "pool_gradient"}),
        ("functions.cl", {variant.name for variant in VARIANTS if variant.name == type(variant).name}),
    ],
)
def test_editing_a_template_changes_the_versions_of_the_variants_that_include_it(monkeypatch, edited, changed):
    def with_edit(file_name):
        return {name: text + "\n" if name == edited else text for name, text in template_texts(file_name).items()}

    before = {type(variant): variant.version for variant in VARIANTS}
    monkeypatch.setattr(variant_module, "template_texts", with_edit)
    assert {cls.name for cls, version in before.items() if cls().version != version} == changed
