"""Drivers that cannot run the kernels are left out, with the reason. test_mesa.py has the real ones."""

from functools import cache
from types import SimpleNamespace

import pytest

from netconv.base.errors import DeviceError, NetconvError
from netconv.runtime.device import devices
from netconv.runtime.device.opencl import cl
from netconv.runtime.device.programs import build_options


def driver(platform, name, kind, language="1.2", version="25.0.7"):
    handle = SimpleNamespace(
        platform=SimpleNamespace(name=platform, version="OpenCL"),
        name=name,
        type=kind,
        opencl_c_version=f"OpenCL C {language} ",
        driver_version=version,
        available=True,
        compiler_available=True,
        host_unified_memory=kind == cl.device_type.CPU,
        max_compute_units=2 if name == "pthread" else 36,
        max_clock_frequency=1000,
        global_mem_size=1 << 30,
    )
    return SimpleNamespace(name=platform, get_devices=lambda: [handle])


CLOVER = driver("Clover", "RX 580", cl.device_type.GPU, language="1.1")
RUSTICL = driver("rusticl", "RX 580", cl.device_type.GPU)
POCL = driver("Portable Computing Language", "pthread", cl.device_type.CPU, version="3.1")
LLVMPIPE = driver("rusticl", "llvmpipe (LLVM 19)", cl.device_type.CPU)
OLD_LLVMPIPE = driver("rusticl", "llvmpipe (LLVM 15)", cl.device_type.CPU, version="22.3.6")


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(devices, "_list_devices", cache(devices._list_devices.__wrapped__))
    monkeypatch.setattr(devices, "has_intel_runtime", lambda: False)
    return lambda *platforms: monkeypatch.setattr(cl, "get_platforms", lambda: platforms)


@pytest.mark.parametrize(
    ("platform", "message"),
    [
        (CLOVER, r"RX 580 \(Clover\) has only OpenCL C 1.1.*RUSTICL_ENABLE.*radeonsi"),
        (driver("Other", "Old", cl.device_type.GPU, language="1.1"), "needs 1.2. Install a newer driver"),
    ],
)
def test_an_old_driver_alone(platform, message, install):
    install(platform)
    with pytest.raises(DeviceError, match=message):
        devices.find_device()


@pytest.mark.parametrize(("platform", "is_old"), [(OLD_LLVMPIPE, True), (LLVMPIPE, False)])
def test_an_old_llvmpipe_is_treated_as_a_gpu_and_gets_a_notice(platform, is_old, install, monkeypatch, caplog):
    install(platform)
    monkeypatch.setattr(cl, "Context", list)
    device = devices.find_device()
    assert device.context
    assert (device.acts_as_gpu, "65,535 iterations" in caplog.text) == (is_old, is_old)


@pytest.mark.parametrize("stated", ["1.2", "2.0"])
def test_a_driver_without_a_list_of_languages_builds_with_the_one_that_it_states(stated):
    (handle,) = driver("Other", "Old", cl.device_type.GPU, language=stated).get_devices()
    handle.single_fp_config = 0
    assert f"-cl-std=CL{stated}" in build_options("#define NEEDS_NEWEST_OPENCL_C", handle)


def test_a_cpu_that_works_comes_before_a_gpu_that_does_not(install, cli):
    install(CLOVER, LLVMPIPE, POCL)
    assert [device.name for device in devices.list_devices()] == ["pthread", "llvmpipe (LLVM 19)"]
    with pytest.raises(NetconvError, match=r"no device matches 'gpu'.*RUSTICL_ENABLE"):
        devices.find_device("gpu")
    assert "RUSTICL_ENABLE" in cli("devices").err


def test_nothing_is_said_of_clover_once_rusticl_has_the_device(install):
    install(CLOVER, POCL, RUSTICL)
    assert (str(devices.find_device()), devices.device_refusals()) == ("RX 580 (rusticl)", ())
