"""Captures a module as an exported program, with a dynamic batch where that gives the module's results."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from netconv.base.errors import NetconvError, abridged, suggestion
from netconv.formats.pytorch.branches import Axes, check_branches
from netconv.formats.pytorch.calls import CALL, leaves, own_copy
from netconv.formats.pytorch.comparing import agrees_with_module, check_gradients
from netconv.formats.pytorch.examples import Example
from netconv.formats.pytorch.library import quietly
from netconv.formats.pytorch.translating import BATCH, Interface, translate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Captured:
    program: Any
    module: Any  # the copy whose tensors the program holds
    example: Example
    outputs: list[str]
    left_out: list[str]  # the results that are no tensors


def export_module(module: Any, inputs: Any, dynamic_axes: Axes, path: Path, *, for_training: bool) -> Example:
    """Writes a module as ONNX: in `eval()` mode or, for training, with each of its parts in the mode that it has.

    Returns the example that was exported, in which a batch of 1 may have become 2.
    """
    name = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        raise NetconvError("PyTorch cannot export a TorchScript module. Give the module that it was made from.")
    example = Example.of(module, inputs)
    axes = _checked_axes(dynamic_axes, example)
    # The exporter lays out attention's result as the plain kernel does, and fails on views that suit another layout.
    with quietly(f"PyTorch cannot export {name}"), sdpa_kernel(SDPBackend.MATH):
        captured = _with_dynamic_batch(module, example, axes, for_training)
        is_fixed = captured is None
        captured = captured or _capture(module, example, axes, (), for_training)
        untried = check_branches(captured.module, captured.program, captured.example, axes)
        call = example.as_record()
        interface = Interface(list(example.names), captured.outputs, axes, {CALL: call} if call else {})
        translated = translate(captured.program, path, interface)
        if for_training:
            check_gradients(captured.module, translated, captured.example)
    if is_fixed and (batched := _batched(example, axes)):
        size = len(example.tensors[batched[0]])
        log.warning(f"The code of {name} depends on the first size of {batched[0]!r}, so that is fixed at {size}.")
    for label, size in untried.items():
        log.warning(f"The code of {name} may branch where {label!r} is {size:,}. The model keeps the example's branch.")
    if captured.left_out and not for_training:
        log.warning(
            f"The model leaves out {abridged(map(repr, captured.left_out), 3)}, since only tensors are outputs."
        )
    if for_training and not module.training and any(map(_depends_on_mode, module.modules())):
        log.warning(
            f"{name} is in eval() mode, so it is trained without dropout, and its running statistics stay as they are. "
            "Call train() on it first if you want those."
        )
    return captured.example


def _checked_axes(given: Axes, example: Example) -> Axes:
    tensors = example.tensors
    for name, axes in given.items():
        if name not in tensors:
            hint = suggestion(name, tensors) or f" The inputs are {abridged(map(repr, tensors))}."
            raise NetconvError(f"dynamic_axes: there is no input {name!r}.{hint}")
        shape = tensors[name].shape
        if wrong := [axis for axis in axes if not -len(shape) <= axis < len(shape) or (axis and shape[axis] < 2)]:
            raise NetconvError(f"dynamic_axes: the example of {name!r} needs an axis {wrong[0]} of size 2 or more.")
    return {name: {axis % tensors[name].ndim: label for axis, label in axes.items()} for name, axes in given.items()}


def _batched(example: Example, axes: Axes) -> list[str]:
    """The inputs that may have a batch: the first with several axes, and those that start with its size."""
    tensors = {name: tensor for name, tensor in example.tensors.items() if tensor.ndim}
    leader = next((tensor for tensor in tensors.values() if tensor.ndim > 1), None)
    names = [name for name, tensor in tensors.items() if leader is None or len(tensor) == len(leader)]
    return [name for name in names if axes.get(name, {}).get(0, BATCH) == BATCH or len(tensors[name]) == 1]


def _with_dynamic_batch(module: Any, example: Example, axes: Axes, for_training: bool) -> _Captured | None:
    """PyTorch refuses a named size that the code branches on, but takes it to be above 1. So 1 is tried as well."""
    tensors = example.tensors
    batched = _batched(example, axes)
    # A further input, such as a table, may start with the batch's size by chance.
    for names in filter(None, dict.fromkeys(map(tuple, (batched, batched[:-1], batched[:1])))):
        doubled = {name: torch.cat([tensors[name]] * 2) for name in names if len(tensors[name]) == 1}
        with suppress(Exception):  # the export at the example's own sizes then says what is wrong
            captured = _capture(module, example.with_tensors(doubled), axes, names, for_training)
            single = example.with_tensors({name: tensors[name][:1] for name in names})
            return None if agrees_with_module(captured.module, captured.program, single) is False else captured
    return None


def _capture(module: Any, example: Example, axes: Axes, batched: Sequence[str], for_training: bool) -> _Captured:
    module = own_copy(module) if for_training else own_copy(module).eval()
    results: list[tuple[str, Any]] = []

    def flatten(_module: Any, _arguments: Any, result: Any) -> tuple[Any, ...]:
        """An export refuses containers that PyTorch does not know, such as a dataclass or a cache."""
        named = leaves(result)
        results[:] = [(f"output_{name}" if name[:1].isdecimal() else name or "output", value) for name, value in named]
        return tuple(value for _, value in results if torch.is_tensor(value))

    example = example.copied()
    batch = torch.export.Dim(BATCH)
    shapes = torch.export.ShapesCollection()
    for name, tensor in example.tensors.items():
        sizes = dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC)
        shapes[tensor] = sizes | ({0: batch} if name in batched else {})
    with module.register_forward_hook(flatten), _symbolic_len(module):
        program = torch.export.export(module, *example.arguments(), dynamic_shapes=shapes, strict=False)
    program._guards_code = []  # PyTorch fails on its own code for these if `forward` takes **keywords
    if not (outputs := [name for name, value in results if torch.is_tensor(value)]):
        raise NetconvError(f"{type(module).__name__} returns no tensor.")
    left_out = [name for name, value in results if name not in outputs and value is not None]
    return _Captured(program, module, example, outputs, left_out)


@contextmanager
def _symbolic_len(module: Any) -> Iterator[None]:
    """Python's `len` must return an int, so `x.view(len(x), -1)` would fix the batch. This one returns the size."""

    def length(sized: Any) -> Any:
        return sized.shape[0] if torch.is_tensor(sized) and sized.ndim else len(sized)

    scopes = (getattr(inspect.unwrap(part.forward), "__globals__", {}) for part in module.modules())
    changed = {id(scope): scope for scope in scopes if "len" not in scope}.values()
    try:
        for scope in changed:
            scope["len"] = length
        yield
    finally:
        for scope in changed:
            scope.pop("len", None)


def _depends_on_mode(part: Any) -> bool:
    return getattr(part, "track_running_stats", False) or ("Drop" in type(part).__name__ and getattr(part, "p", 1) > 0)
