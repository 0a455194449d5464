"""What `validate` and `bench` are asked to do. The commands and the Python functions both build these requests."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netconv.base.errors import NetconvError
from netconv.base.training_options import TrainingOptions
from netconv.data.images import ImageOptions
from netconv.data.inputs import InputRequest
from netconv.peers.pytorch import TorchModel
from netconv.runtime.options import RuntimeOptions
from netconv.workflows.benchmark.workflow import BenchOptions
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import options_from

File = str | os.PathLike[str]
Numbers = float | Sequence[float]

# For `checked_call`: these arguments are checked where they are read, with messages that give an example.
CHECKED_LATER = dict.fromkeys(("model", "resize", "crop", "mean", "std"), Any)

ONE_SERIES = (
    "--sweep and --decode each time one model and batch, from host arrays. They go neither together, "
    "nor with --per-layer, --csv, --trace, --train or --feed."
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """How to feed and run a model, and where its references are."""

    inputs: InputRequest
    runtime: RuntimeOptions
    training: ConvertOptions  # from `training_options`
    torch: TorchModel | None
    onnx: Path | None

    def __post_init__(self) -> None:
        given = [name for name in TrainingOptions.model_fields if name in self.training.model_fields_set]
        if given and not self.training.train:
            raise NetconvError(f"--{given[0].replace('_', '-')} goes with --train.")

    @property
    def step_options(self) -> ConvertOptions | None:
        """The options of the training step, or None if no step is asked for."""
        return self.training if self.training.train else None


@dataclass(frozen=True, kw_only=True)
class ValidateRequest(Request):
    tolerance: float | None
    max_drop: float | None
    per_layer: bool
    blame: bool
    labels: Path | None
    strict: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tolerance is not None and self.tolerance < 0:
            raise NetconvError(f"--tolerance must be 0 or more, not {self.tolerance}.")
        if self.max_drop is None:
            return
        if not 0 <= self.max_drop <= 100:
            raise NetconvError(f"--max-drop is in points of accuracy, from 0 to 100, and not {self.max_drop:g}.")
        if self.strict and self.tolerance is None:
            raise NetconvError("--strict forbids the mismatches that --max-drop allows. Add --tolerance, or drop one.")


@dataclass(frozen=True, kw_only=True)
class BenchRequest(Request):
    options: BenchOptions
    sweep: str | None
    decode: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        options, engines = self.options, set(self.options.engines)
        if options.warmup < 0 or options.iters < 1 or (self.decode is not None and self.decode < 1):
            raise NetconvError("--warmup is 0 or more, and --iters and --decode are 1 or more.")
        if (self.torch and "torch" not in engines) or (self.onnx and not engines - {"torch"}):
            raise NetconvError("--torch and --onnx name the model for a peer. Add that peer with --vs.")
        needs_fixed_inputs = options.per_layer or options.trace or self.training.train or options.feed != "host"
        if (self.sweep and self.decode) or (self.is_series and needs_fixed_inputs):
            raise NetconvError(ONE_SERIES)

    @property
    def is_series(self) -> bool:
        """Whether the inputs change from run to run."""
        return self.sweep is not None or self.decode is not None


def input_request(
    inputs: Any,
    input_shape: Mapping[str, Sequence[int] | int] | None,
    batch: int | None,
    seed: int,
    images: ImageOptions,
) -> InputRequest:
    """Builds the request from Python's keywords, where `inputs` may be arrays as well as files."""
    sizes = options_from(None, input_shape=input_shape or {}, batch=batch)
    shapes = {name: tuple(shape) for name, shape in sizes.input_shape.items()}
    entries = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, str | os.PathLike) for entry in entries):
        return InputRequest((), shapes, sizes.batch, seed, images, arrays=inputs)
    files = [os.fspath(entry) for entry in entries]
    if not files or not all(files):
        raise NetconvError("inputs is empty. Leave it out to get random inputs.")
    return InputRequest(files, shapes, sizes.batch, seed, images)


def torch_model(torch: Any, weights: File | None) -> TorchModel | None:
    """Describes the PyTorch reference, which is a file, a factory's name or a live module."""
    if isinstance(torch, str | os.PathLike):
        return TorchModel(os.fspath(torch), optional_path(weights))
    if weights:
        raise NetconvError("--weights needs --torch package.module:factory.")
    return None if torch is None else TorchModel(type(torch).__name__, live=torch)


def optional_path(file: File | None) -> Path | None:
    return Path(file) if file else None


def words_in(lists: str | Sequence[str]) -> list[str]:
    """Splits at commas and spaces, so that "a,b" means the same as ["a", "b"]."""
    return (lists if isinstance(lists, str) else ",".join(lists)).replace(",", " ").split()
