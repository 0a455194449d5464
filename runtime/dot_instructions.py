"""Finds a device's instructions for integer dot products, and checks them once against plain arithmetic.

A form that the driver's compiler or the processor does not know ends the process, so each is tried in a child.
"""

import contextlib
import hashlib
import platform
import subprocess
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from netconv.base.cache_folder import cache_folder, write_whole
from netconv.ir.types import INT32
from netconv.kernels.core.launch import LaunchBuilder
from netconv.kernels.core.target import DotInstructions, Family, Target, portable_dot_instructions
from netconv.kernels.core.view import View
from netconv.runtime.device.helpers import child_calling
from netconv.runtime.device.opencl import cl
from netconv.runtime.device.processor import processor_flags

if TYPE_CHECKING:
    from netconv.runtime.device.devices import Device

_FILE = TypeAdapter(DotInstructions)
_VERSION = 2  # of the forms and of how they are built, since a cached answer holds only for those
_PATIENCE = 120  # seconds
_OF_BYTES = ("bytes", "dot_4x8", "dp4a", "vpdpbusd")


class _NoAnswerError(Exception):
    """The child did not get as far as the instruction."""


def find_dot_instructions(device: "Device", family: Family, lanes: int) -> DotInstructions:
    question = f"{_VERSION}\n{device.identity}\n{processor_flags()}\n{family} {lanes}"
    key = hashlib.sha256(question.encode()).hexdigest()[:24]
    path = cache_folder() / "dots" / f"{key}.json"
    with contextlib.suppress(OSError, ValidationError):
        return _FILE.validate_json(path.read_bytes())
    instructions = portable_dot_instructions(family, lanes)
    with contextlib.suppress(_NoAnswerError, OSError, subprocess.TimeoutExpired):
        instructions = _tried(device, family, lanes)
        write_whole(path, _FILE.dump_json(instructions))
    return instructions


def _tried(device: "Device", family: Family, lanes: int) -> DotInstructions:
    def first_correct(forms: Iterable[str]) -> str | None:
        return next((each for each in forms if _is_correct_in_child(device, family, lanes, each)), None)

    plain, flags = portable_dot_instructions(family, lanes), processor_flags()
    if family == "gpu":
        offered = {"dp4a": "NVIDIA" in device.handle.vendor}
        offered["dot_4x8"] = device.kind == "gpu" and "cl_khr_integer_dot_product" in device.handle.extensions
        return DotInstructions(first_correct(filter(offered.get, offered)) or plain.of_bytes)
    if not device.description.is_cpu or platform.machine() not in ("AMD64", "x86_64"):
        return plain
    # The intrinsic's operands are bytes in newer versions of LLVM, and words in older ones.
    forms = ("intrinsic", "intrinsic_words", "assembly", "vex") if flags is None or "vnni" in flags else ()
    of_bytes = first_correct(f"vpdpbusd:{form}" for form in forms)
    fused = [f"vpdpwssd:{form}" for form in forms if of_bytes and form[:4] == of_bytes.partition(":")[2][:4]]
    return DotInstructions(of_bytes, first_correct([*fused, "pmaddwd"]) or plain.of_shorts)


def _is_correct_in_child(device: "Device", family: Family, lanes: int, form: str) -> bool:
    child = child_calling(report, device.index, family, lanes, form)
    said = subprocess.run(**child, capture_output=True, timeout=_PATIENCE).stdout
    if device.identity.encode() not in said.replace(b"\r", b""):
        raise _NoAnswerError
    return bool(said.split()[-1] == b"correct")


def report(index: str, family: Family, lanes: str, form: str) -> None:
    """Runs in the child, and prints its verdict."""
    from netconv.runtime.device.devices import find_device

    device = find_device(index)
    print(device.identity, flush=True)
    print("correct" if is_correct(device, Target(family, int(lanes), 1), form) else "wrong", flush=True)


def is_correct(device: "Device", target: Target, form: str) -> bool:
    """Tests one form with values of the whole range, and the extremes at which a shortcut would saturate."""
    types = (np.uint8, np.int8) if form.startswith(_OF_BYTES) else (np.int16, np.int16)
    random = np.random.default_rng(0)
    sums, inputs, weights = random.integers(-(2**31), 2**31, (3, 1024), INT32)
    inputs[:2], weights[:2] = -1, (0x7F7F7F7F, -0x7F7F7F80)
    products = inputs.view(types[0]).astype(np.int64) * weights.view(types[1])
    expected = (sums + products.reshape(len(sums), -1).sum(1)).astype(INT32)
    builder = LaunchBuilder("dot_probe", target)
    builder.sum_integers(form)
    arguments: list[Any] = []
    queue = cl.CommandQueue(device.context)
    for name, values in {"sums": sums, "inputs": inputs, "weights": weights}.items():
        builder.tensor(name, View.constant(values), "", written=values is sums)
        arguments += [device.allocate(values.nbytes, values), np.int32(0)]
    kernel = cl.Kernel(device.programs.get(builder.launch(1).source), "dot_probe")
    kernel(queue, (len(sums) // target.lanes,), (1,), *arguments)
    cl.enqueue_copy(queue, sums, arguments[0])
    return bool((sums == expected).all())
