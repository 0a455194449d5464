"""`validate --train`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from netconv.cli.output import print_json, print_table, say
from netconv.cli.runtime_flags import Runtime

if TYPE_CHECKING:
    from netconv.data.inputs import InputRequest
    from netconv.peers.pytorch import TorchModel

_WORST = 5


def validate_step(
    path: Path,
    training: dict[str, Any],
    runtime: Runtime,
    request: "InputRequest",
    torch: "TorchModel",
    tolerance: float | None,
    *,
    shows_all: bool,
    as_json: bool,
) -> None:
    from netconv.conversion.workflow import options_from
    from netconv.validation.gradients import validate_training

    result = validate_training(path, options_from(None, **training), runtime.open, request, torch, tolerance)
    if as_json:
        print_json(asdict(result))
    else:
        meaningful = (each for each in result.gradients if each.torch_error < 1)
        worst = sorted(meaningful, key=lambda each: -(each.error or 0))[:_WORST]
        shown = [each for each in result.gradients if shows_all or each in worst or not each.passed]
        count = f"{len(shown)} of {len(result.gradients)} gradients"
        say(f"Against {torch.spec} in float64, on {result.inputs} input{'s' * (result.inputs > 1)}, {count}:")
        rows = (
            [
                each.name,
                "" if each.error is None else f"{each.error:.1e}",
                f"{each.torch_error:.1e}",
                "ok" if each.passed else "differs",
            ]
            for each in (result.loss, *shown)
        )
        print_table(["weight", "error>", "PyTorch's own>", "result"], rows)
        if result.first_divergent:
            say(f"Layer {result.first_divergent!r} is the first to differ, going back from the loss.")
        say(
            f"{'PASS' if result.passed else 'FAIL'} at a tolerance of {result.tolerance:g}, or 3 times PyTorch's error."
        )
    if not result.passed:
        raise typer.Exit(1)
