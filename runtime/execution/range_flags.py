"""What kernels report about the values that they meet: one integer of flags for each launch."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from netconv.base.errors import NetconvError
from netconv.base.range_flags import FAILED, LOST, MIXED, OVERFLOWED
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.transfers import Transfers
from netconv.runtime.plan.specialization import PlannedLayer, Specialization


class Hazard(Enum):
    OVERFLOW = auto()  # a value is too large for half precision
    UNDERFLOW = auto()  # all of a layer's values are too small for it
    # A kernel that transforms whole patches, such as Winograd's, has spread a NaN, an infinity or a huge value to
    # outputs that do not depend on it.
    OUTLIER = auto()


class NumericWarning(NamedTuple):
    """The first layer of a segment that has met a hazard. Its results may be wrong."""

    hazard: Hazard
    layer: PlannedLayer
    has_fallback: bool  # as its specialization says


def outlier_notice(layer: PlannedLayer, *, runs_again: bool) -> str:
    opening = f"Layer {layer.name!r} has met a NaN, an infinity or an outlier"
    if runs_again:
        return f"{opening}. Such an input runs again, on slower kernels that keep it from nearby outputs."
    return f"{opening}, which the kernel that --kernel asks for spreads to nearby outputs."


class RunAgain(Exception):
    """Ends an attempt whose results cannot be trusted, once the engine is set up to do better."""


OnWarning = Callable[[NumericWarning], object]  # it may raise an exception to end the run


def ignore_warning(warning: NumericWarning) -> None:
    """For a run that repeats one whose warnings have been dealt with."""


class RangeFlags:
    """The flags of one launcher. The host reads them in place if it can, and otherwise copies them after each run."""

    def __init__(self, specialization: Specialization, device: Device, transfers: Transfers) -> None:
        self._specialization, self._transfers = specialization, transfers
        self._are_shared = device.shares_memory
        self._may_be_set = False
        count = len(specialization.launches)
        memory = np.zeros(count + device.alignment, np.int32)
        bytes_to_alignment = -memory.ctypes.data % device.alignment
        start = bytes_to_alignment // memory.itemsize
        self._flags = memory[start : start + count]
        if self._are_shared:
            self.place = device.zero_copy(self._flags)
        else:
            self.place = device.allocate(self._flags.nbytes, self._flags), 0

    def note_launches(self) -> None:
        self._may_be_set = True

    def enqueue_clear(self, queue: cl.CommandQueue, copies: list[cl.Event]) -> None:
        if self._may_be_set and self._are_shared:
            self._flags.fill(0)
        elif self._may_be_set:
            copies.append(self._transfers.write(queue, "clear flags", self.place, np.zeros_like(self._flags)))

    def enqueue_read(self, queue: cl.CommandQueue, copies: list[cl.Event]) -> None:
        if not self._are_shared:
            copies.append(self._transfers.read(queue, "read flags", self.place, self._flags))

    def report(self, on_warning: OnWarning) -> None:
        """Reports the warnings of the run that has just finished, and then raises an error if a check has failed.

        The warnings come first, since a value that has overflowed may be what put an index out of range.
        """
        flags = self._flags
        if not np.count_nonzero(flags):
            self._may_be_set = False
            return
        specialization = self._specialization
        hazards = {
            Hazard.OVERFLOW: flags & OVERFLOWED,
            Hazard.UNDERFLOW: flags == LOST,  # without KEPT: small values matter only if the result has no others
            Hazard.OUTLIER: flags & MIXED,
        }
        for hazard, flagged in hazards.items():
            if (launches := np.flatnonzero(flagged)).size:
                on_warning(NumericWarning(hazard, specialization.layer_of(launches[0]), specialization.has_fallback))
        if (failed := np.flatnonzero(flags & FAILED)).size:
            task = specialization.tasks[specialization.launches[failed[0]].task]
            layer = specialization.layers[task.layer]
            raise NetconvError(f"Layer {layer.name!r} ({layer.type}): {task.failure}")
