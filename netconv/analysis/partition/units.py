"""The units that a model is partitioned into, and the phases in which they run.

Phases alternate. Each even phase is one segment, and each odd phase holds the control layers between two segments.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from netconv.analysis.partition.graph import Control
from netconv.ir.operation import Operation

INPUT_PHASE = -1  # the inputs exist from this phase on, and control layers that read nothing else run in it

_positions = itertools.count()


@dataclass(eq=False)
class Unit:
    """A fused group, or a control layer."""

    group: Sequence[Operation]
    phase: int
    is_repeated: bool = False  # each segment that needs its outputs computes them again
    control: Control | None = None
    position: int = field(default_factory=lambda: next(_positions))  # grows in execution order

    @property
    def outputs(self) -> list[str]:
        return [name for operation in self.group for name in operation.outputs if name]


def is_control_phase(phase: int) -> bool:
    return phase % 2 == 1


def phase_of(name: str, writers: Mapping[str, Unit]) -> int:
    """The phase in which a tensor is computed."""
    return writers[name].phase if name in writers else INPUT_PHASE


def control_inputs(control: Control) -> list[str]:
    """The tensors that a control layer reads, itself or in its bodies."""
    return [*control.operation.inputs, *(name for body in control.bodies.values() for name in body.inputs)]
