"""The benchmarks' harness, and how a run rewrites their page."""

import itertools
import os
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import compare, networks
from benchmarks.engines import EngineError, Measurement, measure, speed
from benchmarks.page import Page
from benchmarks.programs import decode
from benchmarks.tables import print_speeds
from tests.support.example_engines import broken, hoarding, noting
from tests.support.graphs import make_model

TEXT = "Before.\n\n<!-- machine -->\n\n<!-- summary -->\n\n<!-- a -->\n\nBetween.\n\n<!-- b -->\n"


def test_engines_take_turns_alone_on_changing_inputs(tmp_path):
    log = tmp_path / "log"
    a, b = measure([partial(noting, log, name) for name in "ab"], [1, 2, 3], rounds=3, seconds=0.05)
    events = [line.split() for line in log.read_text().splitlines()]
    # A thread that spun on in the other engine's turn would break that turn into pieces.
    assert [name for name, _ in itertools.groupby(name for name, _ in events)] == ["a", "b"] * 4
    assert len({a.outputs[0], b.outputs[0], os.getpid()}) == 3
    assert (a.outputs[1], len(a.rounds)) == (1, 3)
    for name in "ab":
        inputs = [value for engine, value in events if engine == name and value != "spins"]
        assert all(one != other for one, other in itertools.pairwise(inputs))


def test_peak_memory_is_each_engines_own():
    large, small = measure([partial(hoarding, 200), partial(hoarding, 0)], [1], rounds=1, seconds=0)
    assert large.peak_mib - small.peak_mib == pytest.approx(200, abs=10)


def test_a_broken_engine_says_why():
    with pytest.raises(EngineError, match=r"(?s)broken.*no such model"):
        measure([broken], [1])


def test_speed_is_taken_within_rounds_and_beside_the_fastest_peer():
    ours, slow, fast = (Measurement(rounds, None, 0) for rounds in ([1, 2, 4], [9, 9, 9], [2, 9, 8]))
    assert speed(ours, slow, fast) == 2


@pytest.mark.slow
def test_the_three_engines_run_the_same_input(tmp_path):
    onnx.save(make_model("(float[N,8] x) => (float[N,4] y)", "y = MatMul(x, w)", w=(8, 4)), path := tmp_path / "m.onnx")
    inputs = [{"x": x} for x in np.random.default_rng(0).standard_normal((2, 3, 8), np.float32)]
    ours, *peers = networks.beside_peers(path, inputs)
    assert all(networks.difference(ours, peer) < 1e-5 for peer in peers)


def test_decoding_feeds_each_token_back_at_its_position():
    class Counter:
        def reset(self):
            self.fed = []

        def run(self, feeds):
            self.fed.append([feeds[name].tolist() for name in ("input_ids", "position_ids", "attention_mask")])
            return {"logits": np.eye(10)[feeds["input_ids"] + 1]}

    assert decode(session := Counter(), 2, np.array([5, 7])) == [8, 9]
    assert session.fed == [[[[5, 7]], [[0, 1]], [[1, 1]]], [[[8]], [[2]], [[1, 1, 1]]]]


def test_the_page_and_the_sections_match():
    assert Page(compare.PAGE).problems(["machine", "summary", *compare.SECTIONS]) == []


def section(**speeds):
    def run():
        print("a library's noise")
        print_speeds(["model"], speeds.items())

    return run


@pytest.fixture
def page(tmp_path, monkeypatch):
    (path := tmp_path / "page.md").write_text(TEXT)
    monkeypatch.setattr(compare, "PAGE", path)
    monkeypatch.setattr(compare, "SECTIONS", {"a": section(x=1.0, y=4.0), "b": section(z_1=0.25)})
    monkeypatch.setattr(compare, "SUMMARIZED", {"a": "first", "b": "second"})
    return path


def test_a_run_writes_the_machine_each_table_and_their_summary(page):
    compare.main([])
    blocks = Page(page).blocks()
    assert f"ONNX Runtime {onnxruntime.__version__}" in blocks["machine"]
    assert blocks["a"].splitlines()[2:] == ["| x | 100% |", "| y | 400% |", "| geometric mean (worst) | 200% (100%) |"]
    assert "| all of these | 3 | 100% | 25% | z_1 |" in blocks["summary"]
    compare.SECTIONS["b"] = section(z_1=2.0)
    compare.main(["b"])
    assert "| all of these | 3 | 200% | 100% | x |" in page.read_text()
    Page(page).clear()
    assert page.read_text() == TEXT


def test_a_broken_section_loses_no_other_table(page):
    compare.SECTIONS["a"] = partial(broken, None)
    with pytest.raises(SystemExit, match=r"benchmarks\.compare a$"):
        compare.main([])
    assert [name for name, text in Page(page).blocks().items() if text] == ["machine", "b"]


def test_the_page_never_mixes_machines(page, monkeypatch):
    compare.main([])
    before = page.read_text()
    monkeypatch.setattr(compare, "describe_machine", lambda: "Another machine.\n")
    compare.SECTIONS.update(a=section(x=3.0), b=partial(broken, None))
    compare.main(["a"])
    assert page.read_text() == before
    with pytest.raises(SystemExit):
        compare.main([])
    assert [name for name, text in Page(page).blocks().items() if text] == ["machine", "a"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (TEXT.replace("<!-- a -->", ""), "The section 'a' has no marker"),
        (TEXT + "\n<!-- c -->\n", "The marker 'c' has no section"),
        (TEXT + "\n<!-- a -->\n", "The marker 'a' appears 2 times"),
        (TEXT + "\n| ms |\n|---:|\n| 1 |\n", "The table .* has no marker"),
    ],
)
def test_a_page_that_a_run_would_not_rewrite_is_refused(page, text, problem):
    page.write_text(text)
    with pytest.raises(SystemExit, match=problem):
        compare.main([])
    assert page.read_text() == text
