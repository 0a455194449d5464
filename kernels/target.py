"""What kernel variants know about a device."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Target:
    family: Family
    lanes: int  # floats in the vectors that kernels compute with
    cores: int
    sizes_vary: bool = False  # then tiles must not follow the image size, or each size would build anew

    @property
    def registers(self) -> int:
        """Vector registers. OpenCL does not report them: AVX-512 has 32, and the rest at least 16."""
        return 32 if self.lanes == 16 else 16

    def share(self, count: int, work_each: int = 1, others: int = 1) -> int:
        """How many of `count` units one work-item takes, when `others` such ranges run beside it.

        A GPU wants a work-item for each. A CPU wants a few for each core, each worth its dispatch.
        """
        if self.family == "gpu":
            return 1
        pieces = ceil_div(8 * self.cores, others)
        return max(1, min(count, max(ceil_div(count, pieces), ceil_div(4096, work_each))))

    def workers(self, chunks: int) -> int:
        """Work-items for a kernel in which each has scratch of its own, and so they should be few."""
        return self.cores * (2 if chunks >= 8 * self.cores else 1)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // max(denominator, 1))
