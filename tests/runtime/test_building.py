"""Programs are built side by side in helper processes, which may fail without harm."""

import sys

import pytest

import netconv
from netconv.runtime.device import helpers
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.programs import ProgramCache
from tests.support.graphs import assert_agrees, convert, make_model, random_feeds


@pytest.fixture
def built_here(tmp_path, monkeypatch):
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(helpers, "usable_cores", lambda: 2)
    monkeypatch.setattr(helpers, "_SOURCES_EACH", 1)
    built, build = [], ProgramCache._build
    monkeypatch.setattr(ProgramCache, "_build", lambda self, *rest: built.append(rest) or build(self, *rest))
    return built


def run_three_new_programs(number):
    body = "y = Add(x, a) z = Mul(x, a) w = Div(x, a)"
    model = make_model("(float[4] x) => (float[4] y, float[4] z, float[4] w)", body, a=number)
    assert_agrees(netconv.Session(convert(model), device=find_device().index), model, random_feeds(model))


def test_what_a_helper_takes_is_not_built_again(built_here, monkeypatch):
    monkeypatch.setattr(helpers, "_claimed", lambda folder, sources: iter(()))  # in this process only
    run_three_new_programs(0.731)
    assert built_here == []


@pytest.mark.parametrize(("program", "number"), [("false", 0.732), ("no such program", 0.733)])
def test_a_helper_that_fails(program, number, built_here, monkeypatch):
    monkeypatch.setattr(sys, "executable", program)
    run_three_new_programs(number)
    assert len(built_here) == 3
