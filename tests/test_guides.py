"""Runs the commands of the guides as they are typed."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    ["outputs-differ.md", *(pytest.param(page, marks=pytest.mark.slow) for page in ("model-is-slow.md", "plans.md"))],
)
def test_guide(page, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "netconv.workflows.tuning.workflow.save_tuned", lambda *_: "nowhere"
    )  # the other tests expect none
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    assert len(lines) > 4
    for line in lines:
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(ROOT / arguments[0], run_name="__main__")
        elif program in ("cc", "./netconv-run"):
            subprocess.run(line, shell=True, check=True)
        else:
            assert program == "netconv"
            cli(*arguments, status=int("# exits 1" in line))
