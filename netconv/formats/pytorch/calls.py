"""Calls a user's module with a model's inputs, and takes its result as a model's outputs."""

import copy
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

# In a model's metadata: the module's positional and keyword arguments as JSON, with {INPUT: name} for each tensor.
CALL = "netconv.torch_call"
INPUT = "$input"


def own_copy(module: Any) -> Any:
    """Copies the user's module to the CPU, since even a forward pass in evaluation mode may change it."""
    import torch

    # deepcopy refuses computed tensors, such as those that weight_norm keeps.
    tensors = (value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value))
    return copy.deepcopy(module, {id(t): t.detach().clone() for t in tensors if not t.is_leaf}).cpu()


def call_module(module: Any, tensors: Mapping[str, Any], call: str | None) -> Any:
    """Passes the tensors as the recorded call does, or else in order."""
    if call is None:
        return module(*tensors.values())
    positional, keywords = json.loads(call, object_hook=lambda part: tensors[part[INPUT]] if INPUT in part else part)
    return module(*positional, **keywords)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields what nested containers hold, in the order that the exporters number it, with names like `states_0`."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        yield name, value
        return
    for key, item in items:
        yield from leaves(item, f"{name}_{key}" if name else str(key))


def output_tensors(result: Any) -> list[Any]:
    import torch

    return [value for _, value in leaves(result) if torch.is_tensor(value)]
