"""A compiled plan: all that its file holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from netconv.base.arrays import Shape
from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan.signature import Signature
from netconv.runtime.plan.specialization import PackedConstant, Specialization


class PlanDevice(NamedTuple):
    """The device that a plan was compiled for."""

    name: str
    kind: str  # in words. The plan runs on every device whose `DeviceDescription.kind` is the same.
    identity: str  # of the driver and the processor, for which alone the binaries hold
    needs_identity: bool  # the kernels use instructions that were tried there, and might end the process elsewhere
    library: str  # the driver's file, if the system's OpenCL loader does not list it


class Fingerprint(NamedTuple):
    """What a launch has left in its output, the first time that it runs on a sample. `fingerprints.py` has the sums."""

    segment: int
    specialization: int
    launch: int
    buffer: int
    offset: int  # this and the strides count elements
    shape: Shape
    strides: Shape
    tolerance: float  # for the distance from the sums
    sums: tuple[float, ...]


class SampleInput(NamedTuple):
    shape: Shape
    pattern: PackedConstant  # repeated until it fills the shape


class Sample(NamedTuple):
    inputs: tuple[SampleInput, ...]  # in the order of the signature, with the states
    fingerprints: tuple[Fingerprint, ...] = ()  # in the order that a run meets them
    is_safe: bool = False  # it takes the specializations of a repeated run
    warms_up: bool = False  # it runs when the plan is opened, so that no later size waits for its kernels


@dataclass(frozen=True, eq=False)
class CompiledPlan:
    device: PlanDevice
    signature: Signature
    plan: Plan
    binaries: dict[str, PackedConstant] = field(default_factory=dict)  # by the program's source
    samples: tuple[Sample, ...] = ()  # the first has typical sizes
    is_validated: bool = False  # the first sample's outputs agreed with ONNX Runtime's
    origin: str = "{}"  # JSON, which the C runner does not read: the model's file, and the options

    def specializations(self) -> Iterator[Specialization]:
        return (specialization for segment in self.plan.segments for specialization in segment.specializations)

    def sources(self) -> list[str]:
        """The source of each program, once."""
        return list(dict.fromkeys(launch.source for each in self.specializations() for launch in each.all_launches))
