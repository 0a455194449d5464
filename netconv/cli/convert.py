"""`netconv convert`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from netconv.base.errors import NetconvError
from netconv.cli import common
from netconv.cli.output import print_json, show
from netconv.cli.quantizing_flags import QuantizingFlags
from netconv.cli.runtime_flags import Device
from netconv.cli.training_flags import TrainingFlags
from netconv.display.progress import compiling, progress_bar
from netconv.display.validation import validation_blocks
from netconv.runtime.options import RuntimeOptions

if TYPE_CHECKING:
    from netconv.ir.graph import Model
    from netconv.workflows.validation.results import Validation


class FormatChoice(StrEnum):
    netconv = "netconv"
    onnx = "onnx"
    dlprim = "dlprim"


def convert(
    source: Annotated[
        Path | None,
        typer.Argument(metavar="MODEL", help="An ONNX or .pt2 file, a DLPrimitives .js, or a converted .json."),
    ] = None,
    *,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write. Default: beside the source.")
    ] = None,
    kind: Annotated[
        FormatChoice | None, typer.Option("--format", help="Default: by the suffix of -o, else netconv.")
    ] = None,
    opset: Annotated[
        str | None,
        typer.Option(metavar="N|source", help="With --format onnx: the opset to write. Default: 21 or later."),
    ] = None,
    input_shape: common.InputShape = None,
    batch: common.Batch = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Cut the model at these tensors or layers.")
    ] = None,
    disable_fusing: Annotated[
        list[str] | None,
        typer.Option(
            "--disable-fusing",
            "--finegrain_fusing",
            metavar="LAYERS",
            help="Leave these layers as the source has them.",
        ),
    ] = None,
    disable_pass: Annotated[
        list[str] | None, typer.Option(metavar="PASS[=LAYERS]", help="Turn a pass off, or off for some layers.")
    ] = None,
    enable_pass: Annotated[list[str] | None, typer.Option(metavar="PASS", help="Turn a pass on.")] = None,
    passes: Annotated[list[str] | None, typer.Option(metavar="LIST", help="Run only these passes, or `none`.")] = None,
    relu6_to_relu: Annotated[
        bool, typer.Option("--relu6-to-relu", help="Replace ReLU6 by ReLU. Changes results.")
    ] = False,
    quantizing: QuantizingFlags,
    precision: Annotated[
        common.PrecisionChoice | None, typer.Option(help="fp16 stores the weights as half. Changes results.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of these options. Flags add to it.")] = None,
    validate: Annotated[
        bool, typer.Option("--validate", help="Then compare the written model with the source.")
    ] = False,
    device: Device = None,
    training: TrainingFlags,
    script_source: Annotated[
        Path | None, typer.Option("--model", help="As in onnx2dp.py: the source, for model_dp.js and model_dp.dlp.")
    ] = None,
    js: Annotated[Path | None, typer.Option(help="DLPrimitives' format: the description.")] = None,
    dlp: Annotated[Path | None, typer.Option(help="DLPrimitives' format: the weights as .dlp.")] = None,
    h5: Annotated[Path | None, typer.Option("--h5", help="DLPrimitives' format: the weights as HDF5.")] = None,
    full: Annotated[bool, typer.Option("--full", help="List every pass after the summary.")] = False,
    force: common.Force = False,
    as_json: common.Json = False,
) -> None:
    """Convert and optimize an ONNX model into JSON and HDF5, ONNX, or DLPrimitives' format."""
    from netconv.cli.writing import guard_outputs
    from netconv.display.conversion import conversion_blocks
    from netconv.formats.writing.replacing import is_stream
    from netconv.workflows.conversion import workflow as conversion
    from netconv.workflows.conversion.calibrating import calibrator_for
    from netconv.workflows.conversion.saving import (
        SUFFIXES,
        Format,
        default_output,
        destination_of,
        format_of,
        write_model,
    )
    from netconv.workflows.conversion.summary import conversion_summary

    if device and not validate:
        raise NetconvError("--device is for --validate. The converted model suits every device.")
    source = source or script_source
    if source is None or (script_source and source != script_source) or (js and output):
        raise NetconvError("Give one model to convert, and at most one of -o and --js.")
    is_dlprim = bool(js or dlp or h5 or (script_source and not output and not kind))
    form: Format = "netconv"
    if kind:
        form = kind.value
    elif is_dlprim:
        form = "dlprim"
    elif output:
        form = format_of(output)
    if is_dlprim and form != "dlprim":
        raise NetconvError("--js, --dlp and --h5 go with --format dlprim.")
    named = [file for file in (output, js, dlp, h5) if file]
    if script_source and not output and form == "dlprim":
        js = js or Path("model_dp.js")
        dlp = dlp or Path("model_dp.dlp")
    suffix = f".train{SUFFIXES[form]}" if training.train else SUFFIXES[form]
    path = js or output or default_output(source, suffix)
    destination = destination_of(path, form, dlp, h5)
    derived = destination.files
    for file in named:
        derived.remove(file)
    guard = guard_outputs(named, derived, force=force, models=[source], others=[config])
    if validate and (stream := next(filter(is_stream, destination.files), None)):
        raise NetconvError(f"--validate reads the model back, which {stream} does not allow. Write it to a file.")
    options = conversion.options_from(
        config,
        input_shape=common.parse_shapes(input_shape),
        batch=batch,
        outputs=outputs or (),
        passes=passes,
        enable_pass=enable_pass or (),
        disable_pass=disable_pass or (),
        disable_fusing=disable_fusing or (),
        relu6_to_relu=relu6_to_relu,
        **quantizing,
        precision=precision and precision.value,
        opset=_opset(opset, form),
    ).extended_by(training)
    if options.train and (validate or form != "netconv"):
        raise NetconvError("--train writes netconv's own format. To check the step, use `validate --train --torch`.")
    calibrator = calibrator_for(options, progress=progress_bar)
    model = conversion.convert_with(source, options, calibrator, is_for_onnx=form == "onnx")
    files = write_model(model, destination, guard)
    summary = conversion_summary(model, keeps_groups=form == "netconv")
    report: dict[str, object] = {**summary, "files": list(map(str, files))}
    if not as_json:
        show(conversion_blocks(model, summary, files, keeps_groups=form == "netconv", in_full=full))
    passed = True
    if validate:
        result = _validate_written(model, path, form, device)
        report["validation"] = result.as_json()
        passed = result.passed
        if not as_json:
            show(validation_blocks(result))
    if as_json:
        print_json(report)
    if not passed:
        raise typer.Exit(1)


def _validate_written(model: "Model", path: Path, form: str, device: str | None) -> "Validation":
    """Compares the written file with the source. ONNX Runtime runs an ONNX file, unless a device is given."""
    from netconv.api.session import session_opener
    from netconv.data.inputs import InputRequest
    from netconv.workflows.conversion.original import recorded_source
    from netconv.workflows.conversion.workflow import open_model
    from netconv.workflows.validation import workflow
    from netconv.workflows.validation.comparator import ComparisonSettings
    from netconv.workflows.validation.subject import Export

    settings = ComparisonSettings(onnx=recorded_source(model), label=str(path))
    if form == "onnx" and not device:
        export = Export(path, "The file is written for other engines. --device runs it on netconv's runtime.")
        return workflow.validate(model, export, InputRequest(), settings)
    open_session = session_opener(RuntimeOptions(device=device, progress=compiling))
    return workflow.validate(open_model(path), open_session, InputRequest(), settings)


def _opset(text: str | None, form: str) -> int | Literal["source"] | None:
    if text is None:
        return None
    if form != "onnx":
        raise NetconvError("--opset goes with --format onnx.")
    if text != "source" and not text.isdecimal():
        raise NetconvError(f"--opset takes `source` or a number such as 17, not {text!r}.")
    return "source" if text == "source" else int(text)
