"""No value may change what an elementwise function gives for the others in its vector."""

import numpy as np
import pytest

import netconv
from netconv.ir.ops.record import Call, Known
from netconv.ir.ops.table import OPERATORS
from netconv.kernels.core.expressions import EXPRESSIONS, SELECTING_ATTRIBUTES
from netconv.kernels.core.formula import Output, literal, term
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.runtime.device.devices import require_devices
from netconv.runtime.targets import target_of
from tests.support.graphs import convert, make_model, operators
from tests.support.kernels import run_launches

# Not the `device` fixture, which leaves most cases of a second driver to the slow tests.
on_each_driver = pytest.mark.parametrize("driver", require_devices(), ids=lambda each: each.platform.split()[0])

ORDINARY = np.float32([0, 1e-20, -1e-6, 1e-3, -0.015, 0.016, -0.3, 0.9, 1, -1.5, 2, 3, -7.5, 40, 1e3])
EXTREME = np.float32([2**20, 2**23, 1e7, -1e7, 1e20, 3e38, -3e38, np.inf, -np.inf, np.nan, 1e-42, 200, -200])
NOT_FLOAT = ("And", "Bit", "Equal", "Greater", "Is", "Less", "Not", "Or", "Where", "Xor")
BINARY = ("Add", "Div", "Max", "Min", "Mod/0", "Mod/1", "Mul", "PRelu", "Pow", "Sub", "Sum")
FUNCTIONS = [key for key in EXPRESSIONS if not key.startswith(NOT_FLOAT)]
PARAMETER = 0.75


def among_extremes():
    """Each row has the ordinary values and one extreme. Rows are rotated, so each value shares a vector with it."""
    rows = [np.insert(ORDINARY, place, extreme) for extreme in EXTREME for place in range(0, 16, 3)]
    return np.stack(rows)


def all_functions(device, target, a, b):
    """Evaluates every function in one program, in which a row's number chooses its function."""
    shape = (len(FUNCTIONS), a.size)
    views = {name: View.empty((a.size,)) for name in "ab"} | {"row": View.empty((len(FUNCTIONS), 1))}
    value = literal(0)
    for position, key in enumerate(FUNCTIONS):
        operands = [views["a"], views["b"]] if key in BINARY or "Gradient" in key else [views["a"]]
        result = term(EXPRESSIONS[key].code, *operands, literal(PARAMETER), literal(PARAMETER))
        value = term(f"{{0}} == {position} ? {{1}} : {{2}}", views["row"], result, value)
    output = Output(View.empty(shape)).of(value)
    launch = elementwise(output, target)
    assert f"#define LANES {target.lanes}\n" in launch.source
    rows = np.arange(len(FUNCTIONS), dtype=np.float32)[:, None]
    results = run_launches(device, [launch], views, {"a": a, "b": b, "row": rows}, output.view)
    return dict(zip(FUNCTIONS, results, strict=True))


def in_numpy(key, a, b):
    op, _, form = key.partition("/")
    attrs = dict.fromkeys(EXPRESSIONS[key].attributes, PARAMETER)
    if form:
        attrs[SELECTING_ATTRIBUTES[op]] = int(form) if form.isdigit() else form
    inputs = [Known.of(x.astype(np.float64)) for x in ((a, b) if key in BINARY else (a,))]
    with np.errstate(all="ignore"):
        return OPERATORS[op].evaluate(Call(op, attrs, inputs, [])).astype(np.float32)


@on_each_driver
@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_every_function_is_right_beside_extreme_values(driver, family):
    first = among_extremes().ravel()
    second = np.resize(ORDINARY, first.size)
    a, b = np.concatenate([first, second]), np.concatenate([second, first])
    is_ordinary = np.isin(a, ORDINARY) & np.isin(b, ORDINARY)
    beside = all_functions(driver, target_of(driver, family), a, b)
    alone = all_functions(driver, target_of(driver, family), *(np.where(is_ordinary, x, np.float32(1)) for x in (a, b)))
    for key in FUNCTIONS:
        np.testing.assert_allclose(beside[key][is_ordinary], alone[key][is_ordinary], rtol=1e-6, err_msg=key)
        if "Gradient" not in key:
            # GELU's tail is only as exact as its middle.
            least = 1e-6 if key.startswith("Gelu") else 1e-30
            np.testing.assert_allclose(beside[key], in_numpy(key, a, b), rtol=1e-5, atol=least, err_msg=key)


@on_each_driver
def test_angles_that_a_product_gives_are_right_beside_huge_ones(driver):
    model = make_model(
        "(float[N,1] x) => (float[] y)", "angles = MatMul(x, w) y = Sin(angles)", w=among_extremes().reshape(1, -1)
    )
    converted, x = convert(model), np.float32([[1], [-2], [0.5], [4]])
    assert operators(converted) == ["MatMul+Sin"]
    with np.errstate(all="ignore"):
        expected = np.sin((x * among_extremes().ravel()).astype(np.float64))
    actual = netconv.Session(converted, device=driver.index).run({"x": x})["y"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-30)
