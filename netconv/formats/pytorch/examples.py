"""The example inputs of a module."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.utils import _pytree as pytree

from netconv.base.errors import NetconvError
from netconv.formats.pytorch.calls import INPUT
from netconv.ir.names import Names


@dataclass(frozen=True)
class Example:
    """The arguments of one call, flattened. Its tensors become the model's inputs."""

    structure: Any  # of the pair of positional and keyword arguments
    leaves: list[Any]
    names: dict[str, int]  # the position of each tensor among the leaves

    @classmethod
    def of(cls, module: Any, given: Any) -> Self:
        """Takes a tuple of arguments, a dict of keyword arguments, or one tensor."""
        if isinstance(given, Mapping):
            arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), dict(given)
        else:
            arguments = tuple(given) if isinstance(given, list | tuple) else (given,), {}
        try:
            bound = inspect.signature(module.forward).bind(*arguments[0], **arguments[1])
        except TypeError as error:
            raise NetconvError(f"example_inputs do not fit {type(module).__name__}.forward: {error}.") from error
        parameters = list(bound.arguments)
        paths, structure = pytree.tree_flatten_with_path(arguments)
        taken = Names(())
        names = {}
        for position, (path, leaf) in enumerate(paths):
            if isinstance(leaf, np.ndarray | torch.Tensor):
                _, first, *rest = (astuple(key)[0] for key in path)
                if isinstance(first, int):  # all of *args have one name
                    first = parameters[min(first, len(parameters) - 1)]
                names[taken.fresh("_".join(map(str, (first, *rest))))] = position
        if not names:
            raise NetconvError("example_inputs hold no tensor. Give a tensor, a tuple of them, or a dict of keywords.")
        leaves = [torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf for _, leaf in paths]
        return cls(structure, leaves, names)

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: self.leaves[position] for name, position in self.names.items()}

    def with_tensors(self, tensors: Mapping[str, Any]) -> Self:
        replaced = {self.names[name]: tensor for name, tensor in tensors.items()}
        return type(self)(self.structure, [replaced.get(n, leaf) for n, leaf in enumerate(self.leaves)], self.names)

    def copied(self) -> Self:
        """A module may change its inputs, and an export would take a tensor that is given twice for one input."""
        layout = torch.contiguous_format
        return self.with_tensors({n: t.detach().cpu().clone(memory_format=layout) for n, t in self.tensors.items()})

    def arguments(self) -> Any:
        """Returns the positional and the keyword arguments."""
        return pytree.tree_unflatten(self.leaves, self.structure)

    def run(self, module: Any) -> Any:
        positional, keywords = self.copied().arguments()
        return module(*positional, **keywords)

    def as_record(self) -> str | None:
        """Describes the call for `call_module`, unless it only has tensors in order, or JSON cannot hold it."""
        positional, keywords = self.arguments()
        if not keywords and all(map(torch.is_tensor, positional)):
            return None
        try:
            return json.dumps(self.with_tensors({name: {INPUT: name} for name in self.names}).arguments())
        except TypeError:
            return None
