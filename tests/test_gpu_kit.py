"""The kit's own logic, on steps that take no time. It also has to run from a checkout that is not installed."""

import json
import platform
import re
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_kit

ROOT = Path(__file__).parents[1]


def test_it_goes_on_after_a_failure_and_resumes_after_its_time(tmp_path, monkeypatch, capsys):
    (site := tmp_path / f"site-{platform.python_version()}").mkdir()
    (site / "installed").touch()
    codes = {"crash": "import os; os.abort()", "hang": "import time; time.sleep(99)", "last": "print('{\"a\": 1}')"}
    monkeypatch.setattr(gpu_kit, "KIT", tmp_path)
    monkeypatch.setattr(gpu_kit, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_kit, "steps", lambda options: [(name, ["-c", code]) for name, code in codes.items()])
    statuses = []
    for minutes in ("0.03", "0.005", "1"):
        monkeypatch.setattr(sys, "argv", ["kit", "--minutes", minutes])
        with pytest.raises(SystemExit) as ended:
            gpu_kit.main()
        statuses.append(ended.value.code)
    steps = json.loads((tmp_path / "results.json").read_text())["steps"]
    assert (statuses, [step["status"][:6] for step in steps.values()]) == ([3, 3, 1], ["failed", "failed", "passed"])
    assert steps["last"]["output"] == {"a": 1}


def test_its_tests_exist_and_all_can_be_collected_without_the_other_tools():
    assert all((ROOT / "tests" / file).is_file() for file in gpu_kit.TESTS)
    at_the_top = re.compile(r"^(from|import) (jsonschema|playwright)", re.MULTILINE)
    assert [path for path in (ROOT / "tests").rglob("*.py") if at_the_top.search(path.read_text())] == []
