"""Kernels that a driver would not build or launch, so that others can take their place."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from netconv.base.errors import DeviceError


@dataclass(frozen=True)
class KernelFailure:
    layer: str
    kernel: str  # a variant, or one of its tiles
    reason: str
    is_forced: bool = False
    # Set if the kernel is sound, and only wants a smaller work-group than the device's largest.
    largest_group: int | None = None
    remedy: str = field(default="", compare=False)  # that a compiled plan gives, since it cannot fall back by itself

    def __str__(self) -> str:
        return f"{self.kernel} {self.reason}"


class KernelError(DeviceError):
    def __init__(self, failures: Sequence[KernelFailure]) -> None:
        super().__init__(f"Layer {failures[0].layer!r}: {failures[0]}")
        self.failures = failures
