"""What kernels report about the values that they meet: one integer of flags for each launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netconv.base.errors import NetconvError
from netconv.ir.types import INT32
from netconv.kernels.core.formula import Checked, walk
from netconv.kernels.core.launch import FAILED, LOST, MIXED, OVERFLOWED, RANGE_FLAGS
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.schedule import Task
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.transfers import Transfers


@dataclass(frozen=True)
class Findings:
    """The first layer of a run that met each problem."""

    overflow: LayerWork | None = None  # of half precision
    underflow: LayerWork | None = None
    mixing: LayerWork | None = None  # of an outlier into outputs whose windows do not hold it

    def __or__(self, later: "Findings") -> "Findings":
        return Findings(self.overflow or later.overflow, self.underflow or later.underflow, self.mixing or later.mixing)


NO_FINDINGS = Findings()


class RangeFlags:
    """Most runs set no flag, so they cost a device that shares the host's memory nothing, and any other one copy."""

    def __init__(self, device: Device, transfers: Transfers, tasks: Sequence[Task], *, are_used: bool) -> None:
        """`tasks` has one entry for each launch."""
        self._transfers, self._tasks, self._are_shared = transfers, tasks, device.shares_memory and are_used
        self._flags = np.zeros(len(tasks) if are_used else 0, INT32)
        self._may_be_set = False
        if self._are_shared:
            memory = np.zeros(len(tasks) + device.alignment, INT32)
            self._flags = memory[-memory.ctypes.data % device.alignment // INT32.itemsize :][: len(tasks)]
        self.buffer = (
            device.borrow(self._flags)[0] if self._are_shared else device.allocate(self._flags.nbytes, self._flags)
        )

    def note_launches(self) -> None:
        self._may_be_set = self._flags.size > 0

    def enqueue_clear(self, queue: cl.CommandQueue, copies: list[cl.Event]) -> None:
        if self._may_be_set and self._are_shared:
            self._flags.fill(0)
        elif self._may_be_set:
            copies.append(self._transfers.write(queue, RANGE_FLAGS, (self.buffer, 0), np.zeros_like(self._flags)))

    def enqueue_read(self, queue: cl.CommandQueue, copies: list[cl.Event]) -> None:
        if self._flags.size and not self._are_shared:
            copies.append(self._transfers.read(queue, RANGE_FLAGS.storage, (self.buffer, 0), self._flags))

    def findings(self) -> Findings:
        """Of the run that has just finished. A failed check is an error."""
        if not np.count_nonzero(flags := self._flags):
            self._may_be_set = False
            return NO_FINDINGS
        overflowed, lost, mixed, failed = (
            self._tasks[int(hits.argmax())] if hits.any() else None
            for hits in (flags & OVERFLOWED, flags == LOST, flags & MIXED, flags & FAILED)
        )
        if failed:
            problems = {part.problem for part in walk(failed.problem.output.expression) if isinstance(part, Checked)}
            problem = min(problems) if len(problems) == 1 else "an index is out of range. Check the model's inputs."
            raise NetconvError(f"Layer {failed.layer.name!r} ({failed.layer.type}): {problem}")
        return Findings(*(task.layer if task else None for task in (overflowed, lost, mixed)))
