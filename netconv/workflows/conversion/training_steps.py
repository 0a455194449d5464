"""Opens a model's training step for `validate` and `bench`, and makes the step's inputs."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from netconv.analysis.signature import input_types
from netconv.base.errors import NetconvError
from netconv.data.array_files import read_arrays
from netconv.data.folders import FolderReader, folder_of, is_input_file
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.formats.native.pair import load
from netconv.ir.copying import copy_model
from netconv.ir.graph import Model
from netconv.ir.records import TrainingState
from netconv.ir.types import Array, static_shape
from netconv.runtime.compiler.support import check_support
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.trainable import open_trainable
from netconv.workflows.conversion.workflow import apply_options, is_converted, record_options, recorded_options
from netconv.workflows.training.labels import LabelForm, labels_of


def open_step(origin: Path | Model, options: ConvertOptions, request: InputRequest) -> Model:
    """Loads a saved step if the options do not change it, or else makes one from the source at the requested sizes."""
    if saved := saved_step(origin, options):
        return saved
    source, recorded = open_trainable(origin)
    return step_from(source, recorded.extended_by(options), request)


def saved_step(origin: Path | Model, options: ConvertOptions) -> Model | None:
    """Returns the model if it is a training step that the options do not change."""
    if isinstance(origin, Path) and not is_converted(origin):
        return None
    step = origin if isinstance(origin, Model) else load(origin)
    recorded = recorded_options(step)
    return step if step.training_states and recorded.extended_by(options) == recorded else None


def step_from(source: Model, options: ConvertOptions, request: InputRequest) -> Model:
    sizes = ConvertOptions(batch=request.batch, input_shape={name: list(s) for name, s in request.shapes.items()})
    options = options.extended_by(sizes)
    step = apply_options(copy_model(source), options)
    check_support(step)
    step.source = source.source
    step.read_from = source.read_from
    record_options(step, options)
    return step


class StepReader(FolderReader):
    """Reads a folder for a training step, and draws random labels if the files have none."""

    def __init__(self, step: Model, folder: Path, request: InputRequest) -> None:
        first = next(filter(is_input_file, sorted(folder.iterdir())), folder)
        self._step = step
        self._has_labels = _holds_labels(step, str(first))
        super().__init__(step if self._has_labels else _without_labels(step), folder, request)

    def batches(self, *, endless: bool = False) -> Iterator[dict[str, Array]]:
        labels: dict[int, Array] = {}
        for batch in super().batches(endless=endless):
            if self._has_labels:
                yield _with_checked_labels(self._step, batch)
                continue
            size = len(next(iter(batch.values())))
            if size not in labels:
                labels[size] = _random_labels(self._step, batch, self._request.seed)
            yield batch | {labels_of(self._step): labels[size]}


def step_inputs(step: Model, request: InputRequest) -> dict[str, Array]:
    """Returns one batch for a step. The labels are random, unless the given inputs have them."""
    if folder := folder_of(request):
        return next(StepReader(step, folder, request).batches())
    has_labels = isinstance(request.arrays, Mapping) and labels_of(step) in request.arrays
    if has_labels or any(_holds_labels(step, entry) for entry in request.files):
        return _with_checked_labels(step, gather_inputs(step, request)[1])
    inputs = gather_inputs(_without_labels(step) if request.is_given else step, request)[1]
    return inputs | {labels_of(step): _random_labels(step, inputs, request.seed)}


def _with_checked_labels(step: Model, batch: dict[str, Array]) -> dict[str, Array]:
    if form := LabelForm.of(step):
        form.checked(batch[labels_of(step)])
    return batch


def _holds_labels(step: Model, entry: str) -> bool:
    name = labels_of(step)
    return entry.startswith(f"{name}=") or (
        entry.endswith(".npz") and "=" not in entry and name in read_arrays(Path(entry))
    )


def _without_labels(step: Model) -> Model:
    """Returns a copy whose signature lacks the labels. It is for reading inputs, and cannot be run."""
    name = labels_of(step)
    other = copy.copy(step)
    other.training_states = step.training_states | {name: TrainingState(name)}
    return other


def _random_labels(step: Model, inputs: Mapping[str, Array], seed: int) -> Array:
    *given, (name, kind) = input_types(step).items()
    generator = np.random.default_rng(seed)
    sizes = {dim: n for key, own in given for dim, n in zip(own.shape or (), inputs[key].shape, strict=False) if dim}
    dims = [dim if isinstance(dim, int) else sizes.get(dim or "") for dim in kind.shape or ()]
    shape = static_shape((dims[0] or len(next(iter(inputs.values()))), *dims[1:]))
    softmaxes = [node for node in step.graph.nodes if node.op == "LogSoftmax"]
    classes = (softmaxes[-1].inputs[0].shape or ())[softmaxes[-1].attrs["axis"]] if kind.dtype != np.float32 else 1
    if shape is None or not isinstance(classes, int):
        raise NetconvError(f"The shape of {name!r} is not known. Give it in an --input file, or use --input-shape.")
    if kind.dtype == np.float32:
        return generator.random(shape, np.float32)
    return generator.integers(0, classes, shape)
