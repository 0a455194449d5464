"""The results of `validate`, `bench` and `compile`. They print as the commands' tables, in a terminal or a notebook."""

from netconv.display.benchmark import benchmark_blocks
from netconv.display.blocks import Blocks, Printable
from netconv.display.compiled import compiled_blocks
from netconv.display.validation import training_blocks, validation_blocks
from netconv.workflows.benchmark.results import Benchmark
from netconv.workflows.compiling.summary import PlanSummary
from netconv.workflows.validation.results import Validation
from netconv.workflows.validation.training import TrainingValidation


class ValidationResult(Printable, Validation):
    """The result of `validate`. It has the fields of `netconv validate --json`, and is true if it has `passed`."""

    def _blocks(self) -> Blocks:
        return validation_blocks(self)


class TrainingResult(Printable, TrainingValidation):
    """The result of `validate` for a training step. It has the fields of `netconv validate --train --json`."""

    def _blocks(self) -> Blocks:
        return training_blocks(self)


class BenchResult(Printable, Benchmark):
    """The result of `bench`. It has the fields of `netconv bench --json`. Those that do not apply are None."""

    def _blocks(self) -> Blocks:
        return benchmark_blocks(self.as_json())


class CompileResult(Printable, PlanSummary):
    """The result of `compile`. It has the fields of `netconv compile --json`."""

    def _blocks(self) -> Blocks:
        return compiled_blocks(self.as_json())
