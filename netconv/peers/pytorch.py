"""PyTorch on the CPU, from an exported program, a TorchScript file or a factory function."""

import copy
import importlib
import runpy
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from netconv.base.cores import usable_cores
from netconv.base.errors import NetconvError, gist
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
            return list(_flatten(call(inputs)))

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
    return _in_order(torch, _module(torch, model))


def _module(torch: Any, model: TorchModel) -> Any:
    if model.live is not None:
        return _own_copy(torch, model.live)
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


def _own_copy(torch: Any, module: Any) -> Any:
    """Copies the user's module, since even a forward pass in evaluation mode may change it."""
    if not isinstance(module, torch.nn.Module):
        raise NetconvError(
            f"torch must be a torch.nn.Module, a file or a factory's name, not a {type(module).__name__}."
        )
    # deepcopy refuses computed tensors, such as those that weight_norm keeps.
    tensors = (value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value))
    return copy.deepcopy(module, {id(t): t.detach().clone() for t in tensors if not t.is_leaf}).cpu()


def _in_order(torch: Any, module: Any) -> tuple[_Call, _FixedSizes]:
    module.eval()
    # Copies, because a module may change its input in place.
    return lambda inputs: module(*map(torch.tensor, inputs.values())), lambda inputs: {}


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


def _flatten(value: Any) -> Iterator[Array]:
    """Yields the tensors in the order that the ONNX exporters number them."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _flatten(item)
    elif value is not None:
        yield value.numpy()
