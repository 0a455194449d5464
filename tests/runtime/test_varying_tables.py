"""Resize and Pad read the same source positions whether the device computes them or the host."""

import numpy as np
import pytest

import netconv
from netconv.analysis.binding import Binder
from netconv.runtime.compiler.lowering.operators.resize_tables import COORDINATE_MODES
from tests.support.graphs import assert_agrees, assert_close, convert, make_model

ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
# At these, float32's last bit decides some positions.
SIZES = [(31, 47), (10, 26), (6, 20), (14, 3), (30, 18), (35, 77), (90, 63)]


@pytest.fixture
def plans(monkeypatch):
    """Has an entry for each time that a model was planned."""
    calls, bind = [], Binder.bind_segment
    monkeypatch.setattr(Binder, "bind_segment", lambda *given, **named: calls.append(1) or bind(*given, **named))
    return calls


def resizing(coordinates, modes, source="S", target="T"):
    """Each mode by a scale, and to the size of a second input."""
    layers, outputs = ["size = Shape<start=1>(like)"], []
    for number, mode in enumerate(modes):
        resize = f'Resize<{mode}, axes=[1], coordinate_transformation_mode="{coordinates}", extrapolation_value=-5.0>'
        layers += [f"up{number} = {resize}(x, roi, up)", f"down{number} = {resize}(x, roi, down)"]
        outputs += [f"up{number}", f"down{number}"]
        if "antialias" not in mode:
            layers.append(f"sized{number} = {resize}(x, roi, , size)")
            outputs.append(f"sized{number}")
    signature = f"(float[1,{source}] x, float[1,{target}] like) => ({', '.join(outputs)})"
    return netconv.Session(convert(make_model(signature, " ".join(layers), 19, up=[2.6], down=[0.6], roi=[-0.1, 0.9])))


def feeds(source, target):
    x = np.random.default_rng(source).standard_normal((1, source)).astype(np.float32)
    return {"x": x, "like": np.zeros((1, target), np.float32)}


@pytest.mark.parametrize("count", [3, pytest.param(len(SIZES), marks=pytest.mark.slow)])
@pytest.mark.parametrize("coordinates", COORDINATE_MODES)
def test_nearest_positions(coordinates, count):
    modes = [f'nearest_mode="{rounding}"' for rounding in ROUNDINGS]
    varying = resizing(coordinates, modes)
    for sizes in [*SIZES[:count], (2, 1)]:
        actual, expected = varying.run(feeds(*sizes)), resizing(coordinates, modes, *sizes).run(feeds(*sizes))
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], f"{name} at {sizes}")


@pytest.mark.parametrize("coordinates", ["half_pixel", "tf_crop_and_resize"])
def test_filters(coordinates, plans):
    modes = ['mode="linear"', 'mode="cubic"', 'mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5']
    varying = resizing(coordinates, modes)
    plans.clear()
    results = [varying.run(feeds(*sizes)) for sizes in SIZES[:4]]
    assert len(plans) == 1
    for sizes, actual in zip(SIZES, results, strict=False):
        for name, expected in resizing(coordinates, modes, *sizes).run(feeds(*sizes)).items():
            assert_close(actual[name], expected, 1e-6)


def test_a_fixed_axis_is_resized_around_one_that_varies(plans):
    model = make_model("(float[1,5,W] x) => (y)", 'y = Resize<mode="linear">(x, , s)', s=[1.0, 1.4, 1.0])
    session = netconv.Session(convert(model))
    plans.clear()
    for width in (9, 4, 30):
        assert_agrees(session, model, {"x": feeds(5 * width, 0)["x"].reshape(1, 5, width)})
    assert len(plans) == 1


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_borders(mode, plans):
    model = make_model("(float[1,H,W] x) => (y)", f'y = Pad<mode="{mode}">(x, pads)', 19, pads=[0, -1, 11, 0, 7, 2])
    session = netconv.Session(convert(model))
    plans.clear()
    for height, width in ((9, 20), (2, 2), (3, 5), (4, 3), (12, 11)):
        x = feeds(height * width, 0)["x"].reshape(1, height, width)
        np.testing.assert_array_equal(session.run({"x": x})["y"], np.pad(x[:, 1:], ((0, 0), (0, 7), (11, 2)), mode))
    assert len(plans) == 1


def test_arithmetic_on_sizes_needs_one_plan(plans):
    """Log has no instruction, and so the device computes it."""
    body = """
        n = Size(x) f = Cast<to=1>(n) root = Sqrt(f) log = Log(f) a = Div(x, root) y = Mul(a, log)
        part = Mul(f, ratio) whole = Floor(part) count = Cast<to=7>(whole) z = Range(zero, count, one)
    """
    model = make_model("(float[1,N] x) => (y, z)", body, ratio=0.7, zero=0, one=1)
    session = netconv.Session(convert(model))
    plans.clear()
    for size in (33, 10, 20, 7):
        assert_agrees(session, model, {"x": feeds(size, 0)["x"]})
    assert len(plans) == 1
