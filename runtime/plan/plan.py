"""The top level of a plan: its segments, the branches and loops between them, and its states."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from netconv.base.arrays import DType, Shape
from netconv.runtime.plan.specialization import PackedConstant, Specialization


class SegmentPlan(NamedTuple):
    """Layers that run without waiting for the host. A run takes a specialization whose guards hold for its inputs."""

    inputs: tuple[str, ...]
    specializations: tuple[Specialization, ...] = ()
    gap: str = ""  # in a compiled plan: why some inputs within its ranges have no specialization


@dataclass(frozen=True, eq=False)
class ControlStep:
    """A branch, a loop, or an operation on a sequence. The host directs it, and computes nothing."""

    name: str
    op: str
    inputs: tuple[str, ...]  # an omitted one is empty
    outputs: tuple[str, ...]
    attributes: dict[str, tuple[int, ...]]
    bodies: dict[str, "Block"]


@dataclass(frozen=True, eq=False)
class Block:
    """The steps of a model, of a branch or of a loop's body. A step that is a number runs that segment."""

    steps: tuple[int | ControlStep, ...]
    outputs: tuple[str, ...]
    parameters: tuple[str, ...] = ()
    parameter_ranks: tuple[int, ...] = ()
    # What a loop's outputs are stacked from if it has no iteration. A size that is not known is 0.
    output_types: tuple[tuple[DType, Shape], ...] = ()


class StateLink(NamedTuple):
    """An input that keeps its value from run to run, and the output that gives its next value."""

    input: str
    output: str  # the input's own name if it never changes
    dims: tuple[int | str, ...] | None  # as the input declares them, with a name for each size that varies
    unchanged_shapes: tuple[Shape, ...]  # an output of such a shape says that the state stays as it was


@dataclass(frozen=True, eq=False)
class Plan:
    """How to run one model on one kind of device. Nothing in it changes, so any number of executors can share it."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # one for each of the main block's, with those of the states
    main: Block
    segments: tuple[SegmentPlan, ...]
    states: tuple[StateLink, ...] = ()
    constants: dict[str, PackedConstant] = field(default_factory=dict)  # that control steps read or blocks return
    # Whether kernels may use the caller's arrays themselves. They must then take any alignment, and write no input.
    allows_zero_copy: bool = False

    @property
    def pairs(self) -> dict[str, str]:
        """Each state's output, by its input."""
        return {link.input: link.output for link in self.states}


def control_steps(block: Block) -> Iterator[ControlStep]:
    """Yields each, followed by those in its bodies."""
    for step in block.steps:
        if isinstance(step, ControlStep):
            yield step
            for body in step.bodies.values():
                yield from control_steps(body)
