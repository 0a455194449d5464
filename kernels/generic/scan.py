"""Running sums and products."""

from netconv.kernels.core.formula import VALUE_TYPES
from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import Scan
from netconv.kernels.core.rows import launch_by_rows
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant


class ScanKernel(Variant[Scan]):
    name = "scan"
    solves = Scan

    def launches(self, problem: Scan, target: Target, tile: Tile) -> list[Launch]:
        call = Call("scan", target, lanes=1)
        call.fix(RESULT_TYPE=VALUE_TYPES[problem.x.dtype.name], EXCLUSIVE=problem.exclusive)
        return [launch_by_rows(call, target, problem.x, problem.output, kind=problem.kind)]
