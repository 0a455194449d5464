"""Follows the tutorial, block by block."""

import json
import re
import shlex
from importlib import resources
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name in ("china.jpg", "flower.jpg"):
        Path("photos", name).write_bytes(resources.files("sklearn.datasets.images").joinpath(name).read_bytes())
    names, printed = {}, {}
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), re.DOTALL):
        if language == "python":
            exec(block, names)
            continue
        for line in block.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program != "pip":
                assert program == "netconv"
                printed[arguments[0]] = cli(*arguments).out
    assert "2 of 2 files agree" in printed["validate"]
    assert "bell cote" in printed["run"]
    assert "onnxruntime" in printed["bench"]
    assert json.loads(Path("resnet18.json").read_text())["layers"]
    assert Path("resnet18.html").is_file()
    assert names["scores"].shape == (4, 1000)
