import pytest

from netconv.onnxruntime import reading
from netconv.runtime.plan import cache


@pytest.fixture(autouse=True)
def plans(tmp_path, monkeypatch):
    """Each test has a folder of plans of its own. The programs stay in the tests' cache."""
    monkeypatch.setattr(cache, "plans_folder", lambda: tmp_path / "plans")
    return tmp_path / "plans"


@pytest.fixture
def conversions(monkeypatch):
    """Gets an entry for each model that a session converts."""
    converted, read_model = [], reading.read_model

    def counting(path, **keywords):
        converted.append(path)
        return read_model(path, **keywords)

    monkeypatch.setattr(reading, "read_model", counting)
    return converted
