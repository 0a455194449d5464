import json
import os
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from netconv.cli.app import main
from netconv.runtime.device.devices import require_devices

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Not the user's cache, but kept between runs, since compiling is most of the tests' time.
    os.environ["NETCONV_CACHE_DIR"] = str(config.rootpath / "build" / "test-cache")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = require_devices()  # no driver is a failure, not a skip
        metafunc.parametrize("device", devices, ids=[f"{each.platform.split()[0]}{each.index}" for each in devices])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Building programs takes minutes, so the quick tests leave cases to the slow ones.

    They keep every fourth case on each driver but the first, and every n-th of a test that is marked `thinned(n)`.
    """
    seen = Counter()
    for item in (item for item in items if not item.get_closest_marker("slow")):
        device = item.callspec.params.get("device") if "device" in item.fixturenames else None
        driver, mark = device.index if device else 0, item.get_closest_marker("thinned")
        if seen[item.function, driver] % ((mark.args[0] if mark else 1) * (4 if driver else 1)):
            item.add_marker(pytest.mark.slow)
        seen[item.function, driver] += 1


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process, and checks its exit status."""

    def run(*arguments, status=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        finished = Finished(exit_info.value.code or 0, *capfd.readouterr())
        assert finished.status == status, finished.out + finished.err
        assert "Traceback" not in finished.err
        assert "did not expect" not in finished.err
        return finished

    return run


@pytest.fixture(scope="session")
def vovnet(tmp_path_factory):
    import onnx

    from examples.vovnet import build_vovnet

    path = tmp_path_factory.mktemp("vovnet") / "vovnet.onnx"
    onnx.save(build_vovnet(size=64, classes=10), path)
    return path
