"""Names the processor, the driver and the peers that a run measures with."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

from netconv.base.cores import usable_cores
from netconv.runtime.device.devices import find_device

_FEATURES = {"AVX2": "avx2", "AVX-512": "avx512f", "VNNI": "avx512_vnni|avx_vnni", "AMX": "amx_tile"}
_PEERS = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "PyTorch": "torch"}


def describe_machine():
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    # A virtual machine may hide the processor's full name, and then only the numbers tell its generation.
    details = [f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields]
    details += [name for name, flag in _FEATURES.items() if re.search(rf"\b({flag})\b", fields.get("flags", ""))]
    processor = fields.get("model name", platform.machine()) + (f" ({', '.join(details)})" if details else "")
    device = find_device()
    return "\n".join(
        [
            f"- Processor: {usable_cores()} cores of {processor}.",
            f"- netconv's device: {device.name}, a {device.kind.upper()}, on {describe_driver(device)}.",
            f"- Peers: {', '.join(f'{name} {version(package)}' for name, package in _PEERS.items())}.\n",
        ]
    )


def describe_driver(device):
    return f"{device.platform} {device.handle.driver_version}"
