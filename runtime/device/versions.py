"""The versions of OpenCL C that a device has, and the drivers that are too old for netconv's kernels."""

import contextlib
import re

from netconv.runtime.device.opencl import cl

Version = tuple[int, int]

BASE_LANGUAGE = (1, 2)
# A source says so itself, and so do the sources in a compiled plan. The C runner looks for the same line.
_NEEDS_NEWEST = "#define NEEDS_NEWEST_OPENCL_C"
# Mesa 22.3's llvmpipe ends a work-item's loops after 65,535 iterations in all. This is the first known not to.
_LEAST_LLVMPIPE = (25, 0)


def _version_in(text: str) -> Version | None:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None


def _stated_language(device: cl.Device) -> Version:
    try:
        return _version_in(device.opencl_c_version) or BASE_LANGUAGE
    except cl.Error:  # the query came with OpenCL 1.1
        return 1, 0


def language_for(source: str, device: cl.Device) -> Version:
    """The version of OpenCL C to build a source with: 1.2, unless it asks for the device's newest."""
    if _NEEDS_NEWEST not in source:
        return BASE_LANGUAGE
    versions = [_stated_language(device)]
    # An OpenCL 3.0 device states only the version whose features it has in full. Older drivers have no such list.
    with contextlib.suppress(cl.Error, AttributeError):
        versions += [(each.version >> 22, each.version >> 12 & 1023) for each in device.opencl_c_all_versions]
    return max(versions)


def is_llvmpipe(device: cl.Device) -> bool:
    """Whether it is Mesa's device that emulates a GPU on the CPU."""
    return device.name.startswith("llvmpipe")


def ends_long_loops(device: cl.Device) -> bool:
    return is_llvmpipe(device) and (_version_in(device.driver_version) or (0, 0)) < _LEAST_LLVMPIPE


def why_unusable(device: cl.Device) -> str | None:
    """Says why netconv cannot use a device, and what to do about it. The C runner words it alike."""
    platform = device.platform.name.strip()
    name = f"{device.name.strip()} ({platform})"
    if (language := _stated_language(device)) < BASE_LANGUAGE:
        remedy = "Install a newer driver."
        if platform == "Clover":
            remedy = (
                "Turn on Mesa's newer driver, Rusticl: set RUSTICL_ENABLE to the name of the device's Mesa driver, "
                "such as radeonsi for a Radeon, which takes Mesa 23.1 or later."
            )
        return f"{name} has only OpenCL C {language[0]}.{language[1]}, and netconv needs 1.2. {remedy}"
    return None
