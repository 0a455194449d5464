"""`netconv compile`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from netconv.base.errors import NetconvError
from netconv.cli import common
from netconv.cli.input_flags import SampleFlags
from netconv.cli.output import notice, print_json, show
from netconv.cli.runtime_flags import RuntimeFlags

Range = int | tuple[int, ...]


def compile(
    path: common.ModelFile,
    *,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .plan file. Default: beside the model.")
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=LOW:HIGH",
            help="A dimension's size or range, or an input's shape such as x=1,3,64:960,64:960. Repeatable.",
        ),
    ] = None,
    batch: Annotated[
        str | None, typer.Option(metavar="LOW:HIGH", help="The batch's size or range. Default: 1.")
    ] = None,
    target: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compile for the device that `netconv-run --describe` printed.")
    ] = None,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Neither run nor validate the plan, and store no sample for --check.")
    ] = False,
    sample: SampleFlags,
    runtime: RuntimeFlags,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Write a model's kernels, weights and plan to one file, which runs from Python or C without compiling."""
    from netconv.api.compiling import run_compilation
    from netconv.cli.writing import guard_outputs
    from netconv.display.compiled import compiled_blocks
    from netconv.workflows.compiling.workflow import CompileRequest
    from netconv.workflows.conversion.saving import default_output

    request = CompileRequest(
        input_shape=_shapes(input_shape or ()),
        batch=None if batch is None else _range(batch, f"--batch takes a size or a range, such as 1:8, not {batch!r}."),
        target=target,
        runtime=runtime,
        sample=sample,
        check=not no_check,
        on_stage=lambda text: notice(f"{text}..."),
    )
    derived = [] if output else [default_output(path, ".plan")]
    guard_outputs([output], derived, force=force, models=[path], inputs=sample.files, others=[target])
    summary = run_compilation(path, output or derived[0], request).as_json()
    if as_json:
        print_json(summary)
    else:
        show(compiled_blocks(summary))


def _range(text: str, complaint: str) -> Range:
    numbers = [number.strip() for number in text.split(":")]
    if len(numbers) > 3 or not all(number.isdecimal() for number in numbers):
        raise NetconvError(complaint)
    return tuple(map(int, numbers)) if len(numbers) > 1 else int(text)


def _shapes(entries: Sequence[str]) -> dict[str, list[Range]]:
    shapes = {}
    for entry in entries:
        complaint = f"--input-shape takes a name with sizes or ranges, such as length=1:512, not {entry!r}."
        name, _, text = entry.rpartition("=")
        if not name:
            raise NetconvError(complaint)
        shapes[name] = [_range(axis, complaint) for axis in re.split(r"[,x]", text.strip(" []()"))]
    return shapes
