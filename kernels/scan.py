"""Running sums and products."""

from netconv.kernels.formula import VALUE_TYPES
from netconv.kernels.launch import Call, Launch
from netconv.kernels.problems import Scan
from netconv.kernels.rows import launch_by_rows
from netconv.kernels.target import Target
from netconv.kernels.variant import Tile, Variant


class ScanKernel(Variant[Scan]):
    name = "scan"
    solves = Scan

    def launches(self, problem: Scan, target: Target, tile: Tile) -> list[Launch]:
        call = Call("scan", target, lanes=1)
        call.fix(RESULT_TYPE=VALUE_TYPES[problem.x.dtype.name], EXCLUSIVE=problem.exclusive)
        return [launch_by_rows(call, target, problem.x, problem.output, kind=problem.kind)]
