"""PyTorch on the CPU, from an exported program, a TorchScript file or a factory function."""

import copy
import importlib
import runpy
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from netconv.base.cores import usable_cores
from netconv.base.errors import NetconvError, gist
from netconv.formats.pytorch.calls import CALL, call_module, output_tensors, own_copy
from netconv.ir.graph import Model
from netconv.ir.types import Array, Shape
from netconv.peers.runner import Reference

Loaded = TypeVar("Loaded")
_Call = Callable[[Mapping[str, Array]], Any]
_FixedSizes = Callable[[Mapping[str, Array]], Mapping[str | int, int]]


@dataclass(frozen=True)
class TorchModel:
    """The PyTorch model that the user named.

    `spec` is a file, `package.module:factory` or `file.py:factory`. For a `live` module it is only a name.
    """

    spec: str
    weights: Path | None = None
    live: Any = None
    call: str | None = None  # how a module takes the inputs, if not simply in order

    def called_as(self, model: Model) -> Self:
        """A model that netconv has exported records its module's keywords and constant arguments."""
        return replace(self, call=model.metadata.get(CALL))


@dataclass(frozen=True)
class _TorchReference(Reference):
    """A reference whose fixed sizes are known only once the inputs are matched to its arguments."""

    sizes_for: _FixedSizes

    def run_in_pieces(self, inputs: Mapping[str, Array], shapes: Sequence[Shape]) -> list[Array]:
        return Reference(self.run, self.sizes_for(inputs)).run_in_pieces(inputs, shapes)


def _loaded(model: TorchModel, load: Callable[[Any, TorchModel], Loaded]) -> Loaded:
    try:
        import torch
    except ImportError as error:
        raise NetconvError("PyTorch is not installed: pip install torch (netconv's `torch` extra).") from error
    torch.set_num_threads(usable_cores())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript's deprecation is not the user's problem here
            return load(torch, model)
    except NetconvError:
        raise
    except Exception as error:  # the user's code runs here
        raise NetconvError(f"--torch {model.spec} cannot be loaded: {gist(error)}") from error


def load_module(model: TorchModel) -> Any:
    """Loads a module that can be trained."""
    if Path(model.spec).suffix == ".pt2":
        raise NetconvError("--train needs a factory or a TorchScript file as --torch, since a .pt2 has its mode fixed.")
    return _loaded(model, _module)


def torch_reference(model: TorchModel) -> Reference:
    call, fixed_sizes = _loaded(model, _load)
    import torch

    @contextmanager
    def running() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise NetconvError(f"--torch {model.spec} cannot run these inputs: {gist(error)}") from error

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        with running(), torch.inference_mode():
            return [tensor.numpy() for tensor in output_tensors(call(inputs))]

    return _TorchReference(run, {}, running()(fixed_sizes))


def torch_intermediates(model: TorchModel, inputs: Mapping[str, Array]) -> list[Array]:
    """Every float tensor that an operator gives during one run. This works for all three kinds of model."""
    reference = torch_reference(model)
    seen = []
    from torch import Tensor
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recording(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            for output in result if isinstance(result, list | tuple) else [result]:
                if isinstance(output, Tensor) and output.is_floating_point():
                    seen.append(output.detach().float().numpy().copy())  # a later operator may work in place
            return result

    with Recording():
        reference.run(inputs)
    return seen


def _load(torch: Any, model: TorchModel) -> tuple[_Call, _FixedSizes]:
    is_saved = (path := Path(model.spec)).suffix == ".pt2" and path.is_file() and not model.weights
    if is_saved or isinstance(model.live, torch.export.ExportedProgram):
        from netconv.peers.torch_program import ExportedProgram

        program = ExportedProgram(torch.export.load(path) if is_saved else copy.deepcopy(model.live))
        return program, program.fixed_sizes
    module = _module(torch, model).eval()

    def call(inputs: Mapping[str, Array]) -> Any:
        # Copies, because a module may change its input in place.
        return call_module(module, {name: torch.tensor(array) for name, array in inputs.items()}, model.call)

    return call, lambda inputs: {}


def _module(torch: Any, model: TorchModel) -> Any:
    if isinstance(model.live, torch.nn.Module):
        return own_copy(model.live)
    if model.live is not None:
        raise NetconvError(f"torch must be a torch.nn.Module, a file or a factory's name, not a {model.spec}.")
    path = Path(model.spec)
    if not path.is_file():
        if ":" not in model.spec:
            raise NetconvError(f"--torch: there is no file {model.spec}. A factory is written package.module:function.")
        return _from_factory(torch, model)
    if model.weights:
        raise NetconvError(f"--weights goes with a factory; {model.spec} holds its own.")
    try:
        return torch.jit.load(path, map_location="cpu")
    except RuntimeError as error:
        raise NetconvError(
            f"--torch: {path} is neither a .pt2 nor a TorchScript file. "
            "If it holds weights, give it as --weights, with --torch package.module:factory."
        ) from error


def _from_factory(torch: Any, model: TorchModel) -> Any:
    home, _, name = model.spec.rpartition(":")
    is_file = home.endswith(".py")
    sys.path.insert(0, str(Path(home).resolve().parent if is_file else Path.cwd()))
    factory = runpy.run_path(home).get(name) if is_file else getattr(importlib.import_module(home), name, None)
    if factory is None:
        raise NetconvError(f"--torch: {home} has no {name!r}.")
    module = factory()
    if model.weights and model.weights.suffix == ".safetensors":
        from safetensors.torch import load_file

        module.load_state_dict(load_file(model.weights))
    elif model.weights:
        state = torch.load(model.weights, map_location="cpu", weights_only=True)
        module.load_state_dict(state.get("state_dict", state))
    return module
