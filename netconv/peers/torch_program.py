"""Calls a `torch.export` program, whose arguments may be keywords, containers and constants, with flat inputs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from netconv.base.errors import NetconvError, abridged
from netconv.ir.types import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Argument:
    """One leaf of the program's arguments."""

    name: str  # PyTorch's, in lower case, such as `images_0`
    example: Any  # a tensor without data, a symbolic number, or the constant
    is_constant: bool
    is_keyword: bool
    is_read: bool

    @property
    def sizes(self) -> list[int | None]:
        return [size if isinstance(size, int) else None for size in getattr(self.example, "shape", ())]

    def suits(self, array: Array) -> bool:
        """Whether the array has this argument's type and shape, apart from the batch size."""
        if array.ndim != len(self.sizes) or getattr(self.example, "dtype", None) != getattr(torch, array.dtype.name):
            return False
        return all(size in (None, given) for size, given in zip(self.sizes[1:], array.shape[1:], strict=True))

    def value(self, array: Array | None) -> Any:
        if not isinstance(self.example, torch.Tensor):
            return self.example if array is None else array.item()
        if array is None:
            return torch.zeros([int(size) for size in self.example.shape], dtype=self.example.dtype)
        return torch.tensor(array)  # a copy, because a module may change its input in place


class ExportedProgram:
    def __init__(self, program: Any) -> None:
        self._module, self._structure = program.module(), program.call_spec.in_spec
        specs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)  # placeholders come first
        given = [(spec.arg, node) for spec, node in specs if spec.kind == InputKind.USER_INPUT]
        positional = len(pytree.tree_leaves(pytree.tree_unflatten(range(len(given)), self._structure)[0]))
        self._arguments = [
            _Argument(
                node.name,
                spec.value if isinstance(spec, ConstantArgument) else node.meta["val"],
                is_constant=isinstance(spec, ConstantArgument),
                is_keyword=position >= positional,
                is_read=bool(node.users),
            )
            for position, (spec, node) in enumerate(given)
        ]
        self._has_warned = False

    def __call__(self, inputs: Mapping[str, Array]) -> Any:
        arrays = {argument: inputs[name] for argument, name in self._match(inputs).items()}
        leaves = [argument.value(arrays.get(argument)) for argument in self._arguments]
        positional, keywords = pytree.tree_unflatten(leaves, self._structure)
        return self._module(*positional, **keywords)

    def fixed_sizes(self, inputs: Mapping[str, Array]) -> dict[str | int, int]:
        """The first size of each input, where the program takes no other."""
        firsts = {name: argument.sizes[0] for argument, name in self._match(inputs).items() if argument.sizes}
        return {name: size for name, size in firsts.items() if size is not None}

    def _match(self, inputs: Mapping[str, Array]) -> dict[_Argument, str]:
        """The input of each argument. Keywords match by name, and the rest take the first free input that suits."""
        wanted = self._wanted(list(inputs))
        names = {name.lower(): name for name in inputs}
        are_all_named = all(argument.name in names for argument in wanted)
        matches = {a: names[a.name] for a in wanted if a.name in names and (a.is_keyword or are_all_named)}
        free = [name for name in inputs if name not in matches.values()]
        for argument in wanted:
            if argument not in matches:
                suitable = [name for name in free if argument.suits(inputs[name])] or free
                if argument.is_keyword and len(suitable) > 1 and not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        f"No input is named after PyTorch's keyword {argument.name!r}, so it gets {suitable[0]!r}. "
                        "If that is wrong, export the .pt2 with its keywords in the order of the model's inputs."
                    )
                matches[argument] = suitable[0]
                free.remove(suitable[0])
        return matches

    def _wanted(self, names: Sequence[str]) -> list[_Argument]:
        """The arguments that need an input. An ONNX exporter may have dropped those that nothing reads."""
        variable = [argument for argument in self._arguments if not argument.is_constant]
        lowercase = {name.lower() for name in names}
        for wanted in (variable, [argument for argument in variable if argument.is_read or argument.name in lowercase]):
            if len(wanted) == len(names):
                return wanted
        raise NetconvError(
            f"it takes the inputs {abridged(repr(argument.name) for argument in variable)}, and the model has "
            f"{abridged(map(repr, names))}. Export both with the same arguments."
        )
