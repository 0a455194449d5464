"""The keywords that `validate` and `bench` share, turned into what the workflows take."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from netconv.api.session import Session
from netconv.base.errors import NetconvError, suggestion
from netconv.data.images import ImageOptions
from netconv.data.inputs import InputRequest
from netconv.ir.graph import Model
from netconv.peers.pytorch import TorchModel
from netconv.runtime.options import RuntimeOptions
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import options_from

File = str | os.PathLike[str]

_TRAINING = ("train", "loss", "optimizer", "lr", "momentum", "weight_decay", "freeze", "unfreeze")
_RUNTIME = tuple(field.name for field in dataclasses.fields(RuntimeOptions))
_IMAGES = ("resize", "crop", "mean", "std")
_INPUTS = ("inputs", "input_shape", "batch", "seed", *_IMAGES)


class Keywords:
    def __init__(self, function: str, own: Sequence[str], given: Mapping[str, Any]) -> None:
        """`own` are the function's other keywords, to suggest."""
        known = [*own, *_INPUTS, *_RUNTIME, *_TRAINING]
        if unknown := [name for name in given if name not in known]:
            hint = suggestion(unknown[0], known) or f" It takes {', '.join(dict.fromkeys(known))}."
            raise NetconvError(f"{function} has no keyword {unknown[0]!r}.{hint}")
        self.runtime = {name: given[name] for name in _RUNTIME if name in given}
        self.request = _request(given)
        training = {name: given[name] for name in _TRAINING if given.get(name) is not None and given[name] is not False}
        if training and "train" not in training:
            raise NetconvError(f"--{next(iter(training)).replace('_', '-')} goes with --train.")
        self.training: ConvertOptions | None = options_from(None, **training) if training else None

    def opener(self, **changes: Any) -> Callable[[Model], Session]:
        return lambda model: Session(model, **self.runtime | changes)


def _request(given: Mapping[str, Any]) -> InputRequest:
    sizes = options_from(None, input_shape=given.get("input_shape") or {}, batch=given.get("batch"))
    seed, inputs = RuntimeOptions(seed=given.get("seed", 0)).seed, given.get("inputs")
    files = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    are_files = isinstance(files, list | tuple) and all(isinstance(file, str | os.PathLike) for file in files)
    if are_files and not (files and all(map(os.fspath, files))):
        raise NetconvError("inputs is empty. Leave it out to get random inputs.")
    return InputRequest(
        [os.fspath(file) for file in files or ()] if are_files else (),
        {name: tuple(shape) for name, shape in sizes.input_shape.items()},
        sizes.batch,
        seed,
        ImageOptions.of(**{name: given[name] for name in _IMAGES if given.get(name) is not None}),
        arrays=None if are_files else inputs,
    )


def keywords_of(request: InputRequest) -> dict[str, Any]:
    """Those that give this request."""
    images = request.images
    sizes = {
        "inputs": request.files or None,
        "input_shape": request.shapes,
        "batch": request.batch,
        "seed": request.seed,
    }
    return sizes | {"resize": images.size, "crop": images.crop, "mean": images.mean, "std": images.std}


def torch_model(torch: Any, weights: File | None) -> TorchModel | None:
    is_named = isinstance(torch, str | os.PathLike)
    if weights and not is_named:
        raise NetconvError("--weights needs --torch package.module:factory.")
    if is_named:
        return TorchModel(os.fspath(torch), Path(weights) if weights else None)
    return None if torch is None else TorchModel(type(torch).__name__, live=torch)
