"""The Python examples, and the manual's snippets as they stand."""

import re
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest

import netconv
from examples import from_torch, relu6_accuracy
from tests.support.graphs import make_model
from tests.support.small_decoder import empty_caches, small_decoder, step_feeds

PAGES = [page for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md")) if "```python" in page.read_text()]
# The first downloads a model, and the second changes the process. test_tutorial.py and test_install.py run them.
PAGES = [page for page in PAGES if page.name not in ("tutorial.md", "onnxruntime.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch, request):
    """Runs a page's Python blocks, after making the files and the variables that they assume."""
    if '"CPU")' in page.read_text():
        request.getfixturevalue("cpu_device")
    monkeypatch.chdir(tmp_path)
    body = "c = Conv(data, w) OSA_10_Concat = Concat<axis=1>(c, c) p = GlobalAveragePool(OSA_10_Concat) y = Flatten(p)"
    onnx.save(make_model("(float[N,3,4,4] data) => (float[N,4] y)", body, w=(2, 3, 1, 1)), "m.onnx")
    netconv.save(netconv.convert("m.onnx"), "net.json")
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 4), np.float32)
    names = {"netconv": netconv, "h5py": h5py, "array": x, "x": x, "labels": np.arange(2), "model": small_decoder()}
    names |= {"prompt": step_feeds(3, 0) | empty_caches(), "next_token": step_feeds(1, 3)}
    names |= {"data_loader": [(np.ones_like(x) * sign, [label] * 2) for sign in (1, -1) for label in range(4)] * 2}
    names |= {"pairs": [(x, np.zeros((2, 4)))] * 8}
    known = len(names)
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet, names)
    assert len(names) > known + 1


def test_from_a_module_to_a_timed_model(capsys):
    from_torch.main("squeezenet1_1", 48)
    assert re.search(r"PASS.*onnxruntime.*torch.*top class", capsys.readouterr().out, re.DOTALL)


@pytest.mark.slow
def test_the_accuracy_with_and_without_relu6(tmp_path):
    kept, replaced = relu6_accuracy.main(tmp_path)
    assert (kept.passed, kept.blame, kept.folder.top1_agreement) == (True, None, 1)
    assert kept.accuracy.top1 == replaced.accuracy.reference_top1 > 0.9
    assert replaced.accuracy.top1 < kept.accuracy.top1
    assert replaced.blame.rewrites == [{"pass": "relu6-to-relu", "layer": "/5/Clip"}]
    assert "has the reference's top-1 accuracy" in str(replaced)
