"""What kernels report about the values that they meet: one integer of flags for each launch."""

from dataclasses import dataclass

import numpy as np

from netconv.base.errors import NetconvError
from netconv.base.range_flags import FAILED, LOST, MIXED, OVERFLOWED
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.transfers import Transfers
from netconv.runtime.plan.specialization import PlannedLayer, Specialization


@dataclass(frozen=True)
class Findings:
    """The first layer of a run that met each problem."""

    overflow: PlannedLayer | None = None  # of half precision
    underflow: PlannedLayer | None = None
    mixing: PlannedLayer | None = None  # of an outlier into outputs whose windows do not hold it

    def __or__(self, later: "Findings") -> "Findings":
        return Findings(self.overflow or later.overflow, self.underflow or later.underflow, self.mixing or later.mixing)


NO_FINDINGS = Findings()


class RangeFlags:
    """Most runs set no flag, so they cost a device that shares the host's memory nothing, and any other one copy."""

    def __init__(self, specialization: Specialization, device: Device, transfers: Transfers) -> None:
        self._specialization, self._transfers = specialization, transfers
        self._are_shared = device.shares_memory
        self._may_be_set = False
        count = len(specialization.launches)
        memory = np.zeros(count + device.alignment, np.int32)
        self._flags = memory[-memory.ctypes.data % device.alignment // memory.itemsize :][:count]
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

    def findings(self) -> Findings:
        """Returns those of the run that has just finished. A failed check is an error."""
        if not np.count_nonzero(flags := self._flags):
            self._may_be_set = False
            return NO_FINDINGS
        specialization = self._specialization
        if (failed := np.flatnonzero(flags & FAILED)).size:
            task = specialization.tasks[specialization.launches[failed[0]].task]
            layer = specialization.layers[task.layer]
            raise NetconvError(f"Layer {layer.name!r} ({layer.type}): {task.failure}")
        kinds = flags & OVERFLOWED, flags == LOST, flags & MIXED
        return Findings(*(specialization.layer_of(int(hits.argmax())) if hits.any() else None for hits in kinds))
