"""The conversion workflow: import, cut, optimize, check."""

import logging
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError

from netconv.analysis.selectors import LayerIndex
from netconv.analysis.signature import check_size_names, dimensions, input_types
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError
from netconv.formats.files import blaming
from netconv.formats.native.pair import load
from netconv.formats.onnx.importing import Mode, read_source
from netconv.formats.opening import kind_of, open_source
from netconv.ir.copying import copy_graph
from netconv.ir.editing import cut_at
from netconv.ir.graph import Model
from netconv.ir.opsets.choice import choose_opset, required_opset
from netconv.ir.schemas import default_opset
from netconv.passes.manager import run_passes
from netconv.passes.quantize.quantize import QUANTIZE
from netconv.passes.quantize.quantize_weights import QUANTIZE_WEIGHTS
from netconv.passes.registry import all_passes, marking_passes
from netconv.runtime.compiler.ownership import hand_over
from netconv.runtime.compiler.rebatching import set_input_shapes
from netconv.runtime.compiler.support import check_support, why_it_cannot_run
from netconv.workflows.conversion.calibrating import calibrator_for, folder_or_mark
from netconv.workflows.conversion.in_memory import ModuleExport, SourceLike, source_file
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.pass_choice import choose_passes, options_for_onnx

if TYPE_CHECKING:
    from netconv.workflows.calibration.workflow import Calibrator

log = logging.getLogger(__name__)


ModelLike = Model | SourceLike


@checked_call(source=Any, calibration=Any)
def convert(
    source: SourceLike,
    *,
    example_inputs: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    input_shape: Mapping[str, Sequence[int] | int] | None = None,
    batch: int | None = None,
    outputs: str | Sequence[str] = (),
    passes: str | Sequence[str] | None = None,
    enable_pass: str | Sequence[str] = (),
    disable_pass: str | Sequence[str] = (),
    disable_fusing: str | Sequence[str] = (),
    relu6_to_relu: bool = False,
    quantize: Literal["int8"] | None = None,
    quantize_weights: Literal["int8", "int4"] | None = None,
    keep_int8: str | Sequence[str] = (),
    calibration: str | os.PathLike[str] | Iterable[Any] | None = None,
    calibration_size: int | None = None,
    resize: int | Sequence[int] | None = None,
    crop: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    precision: Literal["fp32", "fp16"] | None = None,
    config: str | os.PathLike[str] | None = None,
    opset: int | Literal["source"] | None = None,
) -> Model:
    """Reads and optimizes a model, as `netconv convert` does, and writes no file.

    - `source` is an ONNX, .pt2 or DLPrimitives file, a ModelProto, a PyTorch module or ExportedProgram, or what
      `torch.onnx.export` returns. It may also be a converted file, of which only the sizes and the opset can change.
    - `example_inputs` are a module's arguments: a tuple, one tensor, or a dict of keywords. The batch varies where the
      module allows that, and `dynamic_axes`, such as `{"input_ids": {1: "length"}}`, lets further sizes vary.
    - `input_shape` fixes the shapes of inputs or the sizes of named dimensions, and `batch` each input's first axis.
    - `outputs` cuts the model at these tensors or layers.
    - `passes` runs only these passes. `enable_pass` and `disable_pass` change single ones, and "PASS=LAYERS" disables
      a pass for some layers. `disable_fusing` leaves layers as the source has them.
    - `relu6_to_relu` replaces ReLU6 by ReLU. `quantize` lets convolutions and matrix products multiply integers.
      `quantize_weights` rounds only their weights, and to 8 bits in the layers that `keep_int8` selects. All of these
      change the results.
    - `calibration` has sample inputs for quantizing: a folder, or an iterable of what `Session.run` takes. At most
      `calibration_size` of its items are used, by default 512. `resize`, `crop`, `mean` and `std` prepare its images.
    - `precision="fp16"` rounds the weights to half precision and stores them so, which halves the file.
    - `config` is a TOML file of these options, to which the keywords add.
    - `opset` prepares the model for saving as ONNX, in that opset or in the source's.
    """
    options = options_from(
        config,
        input_shape=input_shape or {},
        batch=batch,
        outputs=outputs,
        passes=passes,
        enable_pass=enable_pass,
        disable_pass=disable_pass,
        disable_fusing=disable_fusing,
        relu6_to_relu=relu6_to_relu,
        quantize=quantize,
        quantize_weights=quantize_weights,
        keep_int8=keep_int8,
        calibration=folder_or_mark(calibration),
        calibration_size=calibration_size,
        resize=resize,
        crop=crop,
        mean=mean,
        std=std,
        precision=precision,
        opset=opset,
    )
    calibrator = calibrator_for(options, calibration)
    is_for_onnx = options.opset is not None
    with source_file(source, export=ModuleExport(example_inputs, dynamic_axes)) as file:
        return file.kept_by(convert_with(file.path, options=options, calibrator=calibrator, is_for_onnx=is_for_onnx))


def options_from(config: str | os.PathLike[str] | None, **given: object) -> ConvertOptions:
    """Checks the given options, and adds them to those of the TOML file `config`."""
    try:
        options = ConvertOptions.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise NetconvError(f"{first['loc'][0]}: {first['msg']}.") from error
    return options if config is None else ConvertOptions.from_toml(Path(config)).extended_by(options)


def training_options(*, train: bool, **given: object) -> ConvertOptions:
    """Checks the options of training. One that is None stays unset, so that a value recorded in a file still holds."""
    given["train"] = train or None
    return options_from(None, **{name: value for name, value in given.items() if value is not None})


def convert_with(
    source: Path, options: ConvertOptions, calibrator: "Calibrator | None" = None, *, is_for_onnx: bool
) -> Model:
    """Converts a file. By default, a model for ONNX keeps its quantization and ONNX Runtime's own operators."""
    if is_converted(source):
        model = _resized(source, options)
    else:
        model = reconvert(source, options_for_onnx(options) if is_for_onnx else options, calibrator)
    if problem := why_it_cannot_run(model):
        log.warning(f"The model is converted, but {problem}")
    return model


def _resized(path: Path, options: ConvertOptions) -> Model:
    """Loads a converted model at other sizes. It keeps its decisions, since folding cannot be undone."""
    model = load(path)
    if options != ConvertOptions(input_shape=options.input_shape, batch=options.batch, opset=options.opset):
        raise NetconvError(f"{path} is converted already, so only its sizes can change. Convert its source instead.")
    if options.input_shape or options.batch:
        set_input_shapes(model, {name: tuple(shape) for name, shape in options.input_shape.items()}, options.batch)
        record_options(model, recorded_options(model).extended_by(options))
    if options.opset and model.source and model.source.path.is_file():
        with blaming(model.source.path):
            model.source_opset = default_opset(
                open_source(model.source.path, with_weights=False, may_invent_weights=True)
            )
    elif options.opset == "source":
        raise NetconvError(f"--opset source: the source of {path} has moved or is gone. Give the opset's number.")
    choose_opset(model, options.opset)
    return model


def record_options(model: Model, options: ConvertOptions) -> None:
    if model.source:
        model.source = replace(model.source, options=options.model_dump(exclude_defaults=True))


def apply_options(model: Model, options: ConvertOptions, calibrator: "Calibrator | None" = None) -> Model:
    """Cuts an imported model, fixes its sizes, and runs the passes or makes its training step. It changes `model`."""
    options.check_training()
    options.check_quantizing()
    choice = choose_passes(options, LayerIndex(model.source_layers.values()))
    if QUANTIZE.name in choice.enabled and not options.quantize:
        raise NetconvError("The pass quantize needs sample inputs. Give --quantize int8 --calibration FOLDER.")
    check_size_names(model, options.input_shape)
    if options.outputs:
        model = cut_at(model, options.outputs)
    if options.input_shape or options.batch:
        kept = {*input_types(model), *dimensions(model)}
        set_input_shapes(
            model, {n: tuple(shape) for n, shape in options.input_shape.items() if n in kept}, options.batch
        )
    if options.train:
        from netconv.workflows.training.step import training_step  # few conversions need it

        return training_step(model, options, choice)
    choose_opset(model, options.opset)
    if options.opset is None:
        enabled = [rule for rule in all_passes() if rule.name in choice.enabled]
        model.target_opset = required_opset(model, will_go=lambda op: any(rule.decomposes(op) for rule in enabled))
    calibrator = calibrator or calibrator_for(options)
    calibrate = (
        partial(calibrator.calibrate, for_integers=bool(options.quantize))
        if calibrator and options.calibration
        else None
    )
    run_passes(model, choice, all_passes(), calibrate)
    for rule, is_wanted in ((QUANTIZE, options.quantize), (QUANTIZE_WEIGHTS, options.quantize_weights)):
        if is_wanted and not model.layers_rewritten_by(rule.name):
            why = next((f": {made.reason}" for made in model.decisions if made.pass_name == rule.name), "")
            log.warning(f"--{rule.name} has changed no layer{why.rstrip('.')}.")
    model.target_opset = model.target_opset or required_opset(model)
    return model


def recorded_options(model: Model) -> ConvertOptions:
    try:
        return ConvertOptions.model_validate(model.source.options if model.source else {})
    except ValidationError as error:
        first = error.errors()[0]
        raise NetconvError(f"The model's source.options.{first['loc'][0]}: {first['msg']}.") from error


def reconvert(source: Path, options: ConvertOptions, calibrator: "Calibrator | None" = None) -> Model:
    """Imports and optimizes a source file, and records the options. Conversions may share a calibrator."""
    mode: Mode = "training" if options.train else "inference"
    model = read_source(
        source,
        may_invent_weights=options.train,
        mode=mode,
        meanwhile=lambda model: apply_options(model, options, calibrator),
    )
    record_options(model, options)
    return model


def reconvert_quietly(source: Path, options: ConvertOptions, calibrator: "Calibrator | None") -> Model:
    """Converts for a trial. Its notices would be about the trial's flags, and not the user's."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    log.addFilter(is_error)
    try:
        return reconvert(source, options, calibrator)
    finally:
        log.removeFilter(is_error)


def convert_command(source: Path, options: ConvertOptions, output: Path) -> str:
    source_word, output_word = (f"./{path}" if str(path).startswith("-") else str(path) for path in (source, output))
    return shlex.join(["netconv", "convert", source_word, *options.as_flags(), "-o", output_word])


def regroup(model: Model, switches: Sequence[str]) -> Model:
    """Fuses and places the same layers again, with further values of --disable-pass. It needs no source file."""
    fresh = Model(
        copy_graph(model), dict(model.source_layers), deepcopy(model.folded), training_states=model.training_states
    )
    options = recorded_options(model).extended_by(ConvertOptions(disable_pass=list(switches)))
    run_passes(fresh, choose_passes(options, LayerIndex(model.source_layers.values())), marking_passes())
    return fresh


def is_converted(path: Path) -> bool:
    with blaming(path):
        return kind_of(path) == "netconv"


def open_model(path: Path, *, may_invent_weights: bool = False) -> Model:
    """Loads a converted model, or converts a source in memory with the default passes. No user gets the result."""
    if is_converted(path):
        return hand_over(load(path))
    return hand_over(apply_options(read_source(path, may_invent_weights=may_invent_weights), ConvertOptions()))


def opened(model: ModelLike) -> Model:
    if isinstance(model, Model):
        return model
    with source_file(model, argument="model") as file:
        return file.kept_by(open_model(file.path))


def file_of(model: ModelLike) -> Path | None:
    return Path(model) if isinstance(model, str | os.PathLike) else None


def open_runnable(path: Path, *, may_invent_weights: bool = False) -> Model:
    """Opens a model, and refuses one that the runtime cannot run before anything else is asked of the user."""
    model = open_model(path, may_invent_weights=may_invent_weights)
    check_support(model)
    return model
