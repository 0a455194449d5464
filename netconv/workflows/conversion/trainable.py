"""Opens a model for training. A converted model is read again from its source, with its own options and weights."""

import logging
from pathlib import Path

import numpy as np

from netconv.analysis.signature import input_types
from netconv.base.errors import NetconvError, abridged
from netconv.base.notices import without_notices
from netconv.formats.native.pair import load
from netconv.formats.onnx.importing import read_source
from netconv.ir.copying import copy_model
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import apply_options, is_converted, recorded_options
from netconv.workflows.training.drops import without_drops
from netconv.workflows.training.rebuilding import rebuilt
from netconv.workflows.training.step import RATE
from netconv.workflows.training.weights import in_source_layout, untied

log = logging.getLogger(__name__)


def open_trainable(origin: Path | Model) -> tuple[Model, ConvertOptions]:
    """Returns the model to train, and the options that its file records."""
    if isinstance(origin, Path) and not is_converted(origin):
        return _imported(origin), ConvertOptions()
    converted = origin if isinstance(origin, Model) else load(origin)
    options = recorded_options(converted)
    if converted.source is None:  # such as a model from a Trainer
        return _without_source(converted, options, "it records no source", is_folded=False)
    if not converted.source.path.is_file():
        return _without_source(converted, options, f"its source {converted.source.path} has moved or is gone")
    source = _imported(converted.source.path)
    edited = _edited_weights(converted, source, options)
    if RATE in converted.training_states and RATE in edited:
        options = options.model_copy(update={"lr": float(edited.pop(RATE)[1])})
    operations, constants = untied(source)
    if lost := [name for name, (was, _) in edited.items() if not np.array_equal(was, constants.get(name, np.nan))]:
        return _without_source(converted, options, f"its source does not give its {abridged(map(repr, lost), 3)}")
    if options.quantize or options.quantize_weights:
        log.warning("Quantized weights cannot be trained, so the training starts from the source's.")
    if options.precision == "fp16":
        log.warning("Weights are trained in float32, so the training starts from the source's.")
    source = rebuilt(source, operations, constants | {name: values for name, (_, values) in edited.items()})
    return source, options.without_rounding().model_copy(update={"opset": None})


def for_any_batch(source: Model, options: ConvertOptions) -> ConvertOptions:
    """Drops the sizes that a model was converted for, if its source can be trained on any batch size."""
    shapes = [kind.shape for kind in input_types(source).values()]
    is_free = None not in shapes and any(shape and not isinstance(shape[0], int) for shape in shapes)
    return options.model_copy(update={"batch": None, "input_shape": {}}) if is_free and not options.train else options


def _imported(path: Path) -> Model:
    return read_source(path, may_invent_weights=True, mode="training")


def _without_source(
    converted: Model, options: ConvertOptions, reason: str, *, is_folded: bool = True
) -> tuple[Model, ConvertOptions]:
    if converted.training_states:
        raise NetconvError(f"The saved step cannot be made anew, since {reason}. Run it as it is, with a Session.")
    if is_folded:
        log.warning(f"The model is trained as it was converted, with what was folded, since {reason}.")
    switches = ConvertOptions(disable_pass=options.disable_pass, disable_fusing=options.disable_fusing)
    return rebuilt(converted, *untied(converted)), switches


def _edited_weights(converted: Model, source: Model, options: ConvertOptions) -> dict[str, tuple[Array, Array]]:
    """Finds the weights that differ from a new conversion of the source. Each has that conversion's values first."""
    with without_notices():  # they were given when the model was converted
        again = _weights(apply_options(copy_model(source) if options.train else without_drops(source), options))
    # Another release may name folded weights differently. A missing one counts only if the source has changed.
    has_changed = len({model.source and model.source.sha256 for model in (converted, source)}) > 1
    return {
        name: (again.get(name, np.empty(0)), values)
        for name, values in _weights(converted).items()
        if (not _are_close(again[name], values) if name in again else has_changed)
    }


def _weights(model: Model) -> dict[str, Array]:
    states = {
        n: in_source_layout(own.initial, own) for n, own in model.training_states.items() if own.initial is not None
    }
    return {name: values for name, values in (model.constants() | states).items() if values.dtype.kind == "f"}


def _are_close(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
