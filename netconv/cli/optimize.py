"""`netconv optimize`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from netconv.base.errors import NetconvError
from netconv.cli import common
from netconv.cli.input_flags import Crop, Mean, Resize, Std, image_options
from netconv.cli.output import notice, print_json, say, show
from netconv.cli.runtime_flags import Device
from netconv.display.optimization import candidate_line, optimization_blocks
from netconv.display.progress import progress_bar
from netconv.runtime.options import RuntimeOptions


class GoalChoice(StrEnum):
    speed = "speed"
    size = "size"


def optimize(
    path: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file, or a converted .json for its source.")],
    *,
    folder: Annotated[
        Path, typer.Option("--input", metavar="FOLDER", help="Sample inputs. For --max-drop, a subfolder per class.")
    ],
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="Lose at most this much top-1 accuracy.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(metavar="E", help="Keep the outputs' relative error within this.")
    ] = None,
    goal: Annotated[GoalChoice, typer.Option("--for", help="What to improve.")] = GoalChoice.speed,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .json or .onnx to write. Default: MODEL.optimized.json.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Default: OUTPUT.candidates.html, beside the output.")
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="A text file with each class's name on its line.")] = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="Start no new trial after this long.")] = 180,
    batch: Annotated[int, typer.Option(help="Time runs of this many items.")] = 1,
    seed: Annotated[int, typer.Option(help="Decides which items are searched on, and which reported on.")] = 0,
    resize: Resize = None,
    crop: Crop = None,
    mean: Mean = "0",
    std: Std = "1",
    config: Annotated[Path | None, typer.Option(help="A TOML file of convert's options, for every candidate.")] = None,
    device: Device = None,
    precision: Annotated[
        common.PrecisionChoice | None, typer.Option(help="Run the candidates as `run` does with this.")
    ] = None,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Find the fastest or smallest conversion that loses no more than you accept, layer by layer, on the device."""
    from netconv.api.optimizing import run_optimization
    from netconv.api.session import session_opener
    from netconv.cli.writing import guard_outputs
    from netconv.formats.guard import require_suffix
    from netconv.formats.writing.replacing import is_stream
    from netconv.workflows.conversion.saving import default_output, destination_of, format_of, write_model
    from netconv.workflows.conversion.workflow import options_from
    from netconv.workflows.optimization.judging import Budget
    from netconv.workflows.optimization.search import SearchSettings
    from netconv.workflows.optimization.workflow import OptimizeRequest

    accepted = Budget(max_drop, max_error, labels=labels)
    target = output or default_output(path, ".optimized.json")
    if format_of(target) == "dlprim":
        raise NetconvError(f"DLPrimitives' format holds only float32. Write a .json or an .onnx, and not {target}.")
    destination = destination_of(target, format_of(target))
    page = plot or (None if is_stream(target) else target.with_suffix(".candidates.html"))
    if plot:
        require_suffix(plot, "--plot", ".html", ".htm")
    derived = [file for file in (*destination.files, page) if file and file not in (output, plot)]
    guard = guard_outputs(
        [output, plot], derived, force=force, models=[path], inputs=[str(folder)], others=[config, labels]
    )
    settings = SearchSettings(
        goal=goal.value,
        seconds=budget,
        kind=destination.kind,
        batch=batch,
        open_session=session_opener(RuntimeOptions(device=device, precision=precision.value if precision else None)),
        bar=progress_bar,
        on_candidate=lambda candidate: notice(candidate_line(candidate)),
    )
    images = image_options(resize, crop, mean, std)
    request = OptimizeRequest(inputs=folder, images=images, seed=seed, budget=accepted, search=settings, output=target)
    result = run_optimization(path, options_from(config), request)
    files = write_model(result.model, destination, guard)
    if page:
        result.plot(page)
        files = [*files, page]
    if as_json:
        print_json(result.as_json() | {"files": list(map(str, files))})
    else:
        show(optimization_blocks(result))
        say(f"Wrote {', '.join(map(str, files))}.")
