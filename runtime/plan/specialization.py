"""A segment, compiled for one class of input sizes: its size program, and its tables of buffers and launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from netconv.base.arrays import Array, DType, Shape
from netconv.base.size_program import SizeProgram

# A reference to a size: an index into the SizeValues that `Specialization.evaluate_sizes` returns. From 0 up it is a
# register of the size program, and so varies with the inputs. From -1 down it is one of the specialization's literals.
SizeRef = int
SizeValues = list[Any]


@dataclass(frozen=True, eq=False)
class PackedConstant:
    """Weights or other fixed values, in the order that a kernel reads them. Specializations share one by identity."""

    array: Array


class BufferKind(IntEnum):
    TEMPORARY = 0  # lies in an arena, where buffers whose lifetimes do not overlap share memory
    CONSTANT = 1
    SIZES = 2  # holds sizes, and so is written anew when the sizes change
    EXTERNAL = 3  # holds an input or an output, and is attached before each run
    RANGE_FLAGS = 4  # one integer for each launch
    ADDRESSES = 5  # of other buffers in the host's memory, as 64-bit numbers. Merged launches take these.


class Buffer(NamedTuple):
    kind: BufferKind
    dtype: DType
    size: SizeRef  # in elements
    # Its lifetime. The upload is moment 0, and each launch or loop is one more.
    first_use: int = 0
    last_use: int = 0
    constant: PackedConstant | None = None
    elements: tuple[SizeRef, ...] = ()  # of a SIZES buffer, or the numbers of the buffers whose ADDRESSES it holds


class KernelArgument(NamedTuple):
    """An integer. With a buffer it is two arguments: the buffer, and the offset in it, counted in elements."""

    value: SizeRef
    buffer: int | None = None


class PlannedLaunch(NamedTuple):
    source: str  # of the OpenCL program
    function: str
    arguments: tuple[KernelArgument, ...]
    extents: tuple[SizeRef, ...]  # rounded up to the local size, they are the global size
    local_size: Shape
    output_size: SizeRef  # the launch is skipped where this varies and is 0
    task: int


class PlannedLoop(NamedTuple):
    """Consecutive launches that repeat, as the time steps of a recurrent layer do."""

    start: int
    stop: int
    iterations: SizeRef
    advances: dict[int, SizeRef]  # by buffer: how many elements its offsets move in each iteration


class PlannedDispatch(NamedTuple):
    """How a CPU starts the launches. Profiles and checks always take them one by one."""

    # Launches that together do the work of all the others, with their loops. Each has the first task that it does.
    merged: tuple[PlannedLaunch, ...] = ()
    most_cores: int = 0  # unless it is 0: a device with more cores is faster without them
    is_brief: SizeRef | None = None  # where it is not 0, the work is over before another core could help
    reason: str = ""  # why the launches are merged, or are not

    def is_brief_at(self, sizes: SizeValues) -> bool:
        return self.is_brief is not None and bool(sizes[self.is_brief])


class PlannedLayer(NamedTuple):
    name: str
    type: str
    status: str
    reason: str
    sources: tuple[str, ...]  # the source layers whose work it does


class PlannedTask(NamedTuple):
    """One piece of a layer's work, and the kernel that was chosen for it. It takes one launch or a few."""

    layer: int
    kernel: str  # with its tile, such as `conv_direct:6x4`
    reason: str
    is_forced: bool  # by --kernel or --local-size
    has_forced_local_size: bool
    stored_as: DType
    storage_reason: str  # why that is not the type that the model declares
    batch_slice: int  # how many items of the batch it takes, or 0 for all
    failure: str  # what it means if the kernel sets its FAILED flag
    remedy: str = ""  # in a compiled plan: a sentence that names the flag that avoids this kernel


class SizeLabel(NamedTuple):
    """Says that a size varies. A later segment is compiled with one symbol for equal sizes that have one label."""

    name: str
    depends_on_data: bool


class SegmentInput(NamedTuple):
    name: str
    buffer: int
    capacity: tuple[SizeRef, ...] = ()  # the larger shape that its memory must be laid out for, if any
    is_appended_to: bool = False  # a state, behind which the segment writes


class Destination(IntEnum):
    HOST = 0  # an output of the model that nothing else reads
    DEVICE = 1  # a later step reads it, or it is the next value of a state
    NOWHERE = 2  # only its shape is wanted
    PROBE = 3  # a copy of a layer's result, for validation


class SegmentOutput(NamedTuple):
    name: str
    destination: Destination
    dtype: DType
    shape: tuple[SizeRef, ...]
    buffer: int | None
    offset: SizeRef
    has_own_buffer: bool = False  # it fills an EXTERNAL buffer, which must be provided for it
    aliases: str | None = None  # the input that it is, or that it has appended to
    order: Shape = ()  # of its axes in memory, from the outermost; empty for C order
    labels: tuple[SizeLabel | None, ...] = ()


@dataclass(frozen=True, eq=False)
class Specialization:
    size_program: SizeProgram
    literals: tuple[int | float, ...]
    buffers: tuple[Buffer, ...]
    layers: tuple[PlannedLayer, ...]
    tasks: tuple[PlannedTask, ...]
    launches: tuple[PlannedLaunch, ...]
    loops: tuple[PlannedLoop, ...]
    inputs: tuple[SegmentInput, ...]
    outputs: tuple[SegmentOutput, ...]
    # In a compiled plan: if one of its kernels meets a hazard, the run is repeated without such specializations.
    has_fallback: bool = False
    dispatch: PlannedDispatch = field(default_factory=PlannedDispatch)

    def evaluate_sizes(self, guard_inputs: Mapping[str, Sequence[Any]]) -> SizeValues | None:
        """Returns the value of every SizeRef for these inputs, or None if a guard says that it cannot run them."""
        registers = self.size_program.run(guard_inputs)
        return None if registers is None else registers + self._reversed_literals

    @cached_property
    def _reversed_literals(self) -> SizeValues:
        return list(reversed(self.literals))

    @property
    def all_launches(self) -> tuple[PlannedLaunch, ...]:
        return self.launches + self.dispatch.merged

    def layer_of(self, launch: int) -> PlannedLayer:
        return self.layers[self.tasks[self.launches[launch].task].layer]


def is_register(reference: SizeRef) -> bool:
    return reference >= 0
