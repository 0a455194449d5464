"""`netconv inspect`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from netconv.base.errors import NetconvError
from netconv.cli import common
from netconv.cli.input_flags import Inputs
from netconv.cli.output import print_json, show
from netconv.cli.runtime_flags import RuntimeFlags
from netconv.runtime.options import RuntimeOptions

if TYPE_CHECKING:
    from netconv.ir.graph import Model
    from netconv.workflows.compiling.plan_models import PlanFile


def inspect(
    path: common.RunnableFile,
    layer: Annotated[
        str | None, typer.Option(metavar="LAYERS", help="Tell what happened to these layers, and why.")
    ] = None,
    input_shape: common.InputShape = None,
    batch: common.Batch = None,
    plan: Annotated[
        bool, typer.Option("--plan", help="Run the model once, and show its segments, kernels and buffers.")
    ] = False,
    inputs: Inputs = None,
    *,
    full: Annotated[bool, typer.Option("--full", help="List every layer, input and output after the summary.")] = False,
    runtime: RuntimeFlags,
    as_json: common.Json = False,
) -> None:
    """Sum up a model's layers, parameters and FLOPs, or show its plan on a device."""
    from netconv.display.models import history_blocks, model_blocks
    from netconv.runtime.plan.files import is_plan
    from netconv.workflows.compiling.plan_models import PlanFile
    from netconv.workflows.conversion.summary import describe, explain_layers
    from netconv.workflows.conversion.workflow import open_model

    if plan and layer is not None:
        raise NetconvError("--plan shows all layers. Leave out --layer.")
    if not plan and (inputs or runtime != RuntimeOptions(progress=runtime.progress)):
        raise NetconvError("--input and the runtime's flags go with --plan.")
    compiled = PlanFile(path) if is_plan(path) else None
    if compiled and not plan and layer is None:
        if full:
            raise NetconvError(f"--full lists a model's layers, and {path} is a plan. Give --plan for those of a plan.")
        _show_file(compiled, as_json=as_json)
        return
    if compiled:
        model = compiled.stand_in() if plan else compiled.model()
    else:
        model = open_model(path, may_invent_weights=True)
    if plan:
        _show_plan(model, compiled, runtime, inputs or (), common.parse_shapes(input_shape), batch, as_json=as_json)
    elif layer is None:
        description = describe(model, common.parse_shapes(input_shape), batch)
        if as_json:
            print_json(description)
        else:
            show(model_blocks(path, model, description, in_full=full))
    elif as_json:
        print_json({"layers": explain_layers(model, layer)})
    else:
        show(history_blocks(explain_layers(model, layer)))


def _show_file(compiled: "PlanFile", *, as_json: bool) -> None:
    from netconv.display.compiled import compiled_blocks
    from netconv.workflows.compiling.summary import summarize

    summary = summarize(compiled.compiled, compiled.path, compiled.path.stat().st_size).as_json()
    if as_json:
        print_json(summary)
    else:
        show(compiled_blocks(summary))


def _show_plan(
    model: "Model",
    compiled: "PlanFile | None",
    runtime: RuntimeOptions,
    files: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]],
    batch: int | None,
    *,
    as_json: bool,
) -> None:
    from netconv.analysis.states import state_pairs
    from netconv.api.session import plan_opener, session_opener
    from netconv.data.inputs import InputRequest
    from netconv.display.plan import plan_blocks
    from netconv.runtime.compiler.support import check_support
    from netconv.workflows.report.plan import plan_report

    request = InputRequest(files, shapes, batch)
    if compiled:
        request = replace(compiled.fitted(request), states=compiled.pairs)
        report = plan_report(model, plan_opener(compiled.path, runtime), request)
    else:
        check_support(model)
        pairs = state_pairs(model, runtime.state)
        report = plan_report(model, session_opener(replace(runtime, state=pairs)), replace(request, states=pairs))
    if as_json:
        print_json(report)
    else:
        show(plan_blocks(report))
