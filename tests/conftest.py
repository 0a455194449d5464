import gc
import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from netconv.cli.app import main
from netconv.runtime.device.devices import require_devices
from netconv.runtime.targets import target_of
from tests.support import reach, round_trips

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

MERGES_AS_GIVEN = os.environ.get("NETCONV_MERGE_LAUNCHES")


def pytest_addoption(parser):
    parser.addoption(
        "--require-reach", action="store_true", help="fail unless every gradient rule, kernel and lowering is tested"
    )
    parser.addoption(
        "--round-trip-plans", action="store_true", help="run each new plan again after turning it into bytes and back"
    )
    parser.addoption("--plans-in-c", action="store_true", help="run each new plan in the C library too")


def pytest_configure(config):
    if config.getoption("require_reach"):
        config.pluginmanager.register(reach.Check())
    if config.getoption("round_trip_plans") or config.getoption("plans_in_c"):
        config.pluginmanager.register(round_trips.Check(config.getoption("plans_in_c")))
    # Not the user's cache, but kept between runs, since compiling is most of the tests' time.
    os.environ["NETCONV_CACHE_DIR"] = str(config.rootpath / "build" / "test-cache")
    # On a GPU, the first-run check would repair the faults that tests plant, and add to the builds and launches that
    # they count, but only while the cache is cold. Its own tests turn it on.
    os.environ.setdefault("NETCONV_CHECK_KERNELS", "0")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tests share most kernels' programs, but few merged ones. So most tests start kernels one by one.

    Those of plans and the slow ones of networks merge, as users do. The mark `merges` overrules that for a test, and
    NETCONV_MERGE_LAUNCHES for all that have no mark.
    """
    if mark := item.get_closest_marker("merges"):
        merges = "0" if mark.args == (False,) else "1"
    else:
        folders = ("plans", "networks") if item.get_closest_marker("slow") else ("plans",)
        merges = MERGES_AS_GIVEN or ("1" if item.path.parent.name in folders else "0")
    os.environ["NETCONV_MERGE_LAUNCHES"] = merges


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = require_devices()  # no driver is a failure, not a skip
        metafunc.parametrize("device", devices, ids=[f"{each.platform.split()[0]}{each.index}" for each in devices])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every case runs on the first driver. Any other repeats each test's last, and the rest in the slow tests.

    Of the tests of kernels, which take longest to build, it repeats each file's last.
    """
    last = {}
    for item in (item for item in items if "device" in item.fixturenames and not item.get_closest_marker("slow")):
        if driver := item.callspec.params["device"].index:
            key = item.path if item.path.parent.name in ("kernels", "quantized") else item.function, driver
            if earlier := last.get(key):
                earlier.add_marker(pytest.mark.slow)
            last[key] = item


def pytest_collection_finish():
    gc.freeze()  # or every full garbage collection would go through all of PyTorch and the list of tests


@pytest.fixture
def cpu_device():
    """For what only a CPU's driver does. A machine with a GPU may have none."""
    devices = [device for device in require_devices() if device.kind == "cpu"]
    return devices[0] if devices else pytest.skip("the only OpenCL device is a GPU")


@pytest.fixture
def half_device():
    """Intel's CPU runtime has half arithmetic, and PoCL has none."""
    devices = [device for device in require_devices() if target_of(device, "gpu").multiplies_half]
    return devices[0] if devices else pytest.skip("no device has cl_khr_fp16")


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
