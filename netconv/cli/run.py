"""`netconv run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from netconv.cli import common
from netconv.cli.input_flags import InputFlags
from netconv.cli.output import notice, print_json, print_table, say
from netconv.cli.runtime_flags import RuntimeFlags

_DEFAULT_TOP = 5


def run(
    path: common.RunnableFile,
    *,
    request: InputFlags,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz or .npy.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Print the K best classes of the first output.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="For --top: a text file with one class name on each line.")
    ] = None,
    runtime: RuntimeFlags,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Run a model on an OpenCL device."""
    from netconv.analysis.states import state_pairs
    from netconv.api.session import plan_opener, session_opener
    from netconv.cli.writing import guard_outputs
    from netconv.data.array_files import as_named_arrays, write_arrays
    from netconv.data.folders import FolderReader, folder_of, run_folder
    from netconv.data.inputs import gather_inputs
    from netconv.data.top_classes import top_classes
    from netconv.runtime.plan.files import is_plan
    from netconv.workflows.compiling.plan_models import PlanFile
    from netconv.workflows.conversion.workflow import open_runnable

    guard_outputs([output], force=force, models=[path], inputs=request.files, others=[labels])
    plan = PlanFile(path) if is_plan(path) else None
    model = plan.stand_in() if plan else open_runnable(path)
    pairs = plan.pairs if plan else state_pairs(model, runtime.state)
    request = replace(plan.fitted(request) if plan else request, states=pairs)
    folder = folder_of(request)
    runtime = replace(runtime, seed=request.seed)
    open_session = plan_opener(path, runtime) if plan else session_opener(replace(runtime, state=pairs))
    if folder:
        reader = FolderReader(model, folder, request)
        session = open_session(reader.model)
        results = run_folder(session, reader)
        files = [file.name for file in reader.files]
    else:
        model, inputs = gather_inputs(model, request)
        if not request.files:
            notice("Notice: there is no --input, so the inputs are random.")
        session = open_session(model)
        results = as_named_arrays(session.run(inputs))
        files = []
    if output:
        write_arrays(output, results)
    classes = top_classes(*next(iter(results.items())), top or _DEFAULT_TOP, labels) if top or labels else None
    if as_json:
        listed = [{"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()]
        found = {"outputs": listed, "file": output and str(output), "top": classes, "input_files": files}
        print_json(found | {"widened": session.widened})
        return
    print_table(
        ["output", "type", "shape", "min>", "max>"],
        (
            [name, array.dtype, list(array.shape), *(f"{float(f()):.6g}" for f in (array.min, array.max) if array.size)]
            for name, array in results.items()
        ),
    )
    if classes:
        items = files if len(files) == len(classes) else range(len(classes))
        rows = (
            [item, guess["class"], guess["label"], guess["score"]]
            for item, best in zip(items, classes, strict=True)
            for guess in best
        )
        print_table(["item", "class>", "label", "score>"], rows)
    if output:
        say(f"Wrote {output}.")
