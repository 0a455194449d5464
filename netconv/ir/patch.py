"""A patch describes new nodes and what they replace. `patching.py` applies it to a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netconv.ir.builder import NodeBuilder
from netconv.ir.node import Node, Stored, Tensor, Variable, make_constant
from netconv.ir.operation import Operation

UNNAMED = "\0"  # the name of a new tensor, until the patch is applied


class PatchBuilder(NodeBuilder[Tensor]):
    """Builds nodes between a model's tensors, and leaves the model as it is.

    A patch may be declined, so it must use up no name. Its operations know each tensor by a provisional key.
    """

    def __init__(self) -> None:
        super().__init__()
        self._tensors: dict[str, Tensor] = {}
        self.stored: dict[str, Stored] = {}  # in place of `constants`, since these may be packed

    def tensor(self, name: str) -> Tensor:
        if not name:
            return Variable("")
        if name not in self._tensors:  # an output whose name the pass has chosen
            self._tensors[name] = Variable(name)
        return self._tensors[name]

    def name_of(self, tensor: Tensor) -> str:
        if not tensor.name:
            return ""
        key = f"{UNNAMED}{id(tensor)}"
        self._tensors[key] = tensor
        return key

    def node_name(self, op: str) -> str:
        return ""

    def output_name(self, node: str, position: int) -> str:
        return self.name_of(Variable(UNNAMED))

    def add_constant(self, name: str, values: Stored) -> Tensor:
        constant = make_constant(name, values)
        self.stored[self.name_of(constant)] = values
        return constant

    def inputs_of(self, operation: Operation) -> list[Tensor]:
        return [self.tensor(name) for name in operation.inputs]

    def outputs_of(self, operation: Operation) -> list[Tensor]:
        return [self.tensor(name) for name in operation.outputs]


@dataclass(eq=False)
class Patch:
    """A replacement for some layers. Nothing changes until netconv applies it.

    All of `layers` are removed, except those in `keeps`. So each of their outputs must be replaced, or be read by
    them alone; otherwise the patch is declined.
    """

    layers: Sequence[Node]
    reason: str = ""
    keeps: Sequence[Node] = ()
    builder: PatchBuilder = field(default_factory=PatchBuilder, init=False, repr=False)
    replacements: list[tuple[Tensor, Tensor]] = field(default_factory=list, init=False, repr=False)
    # By the key of a new constant: the old one whose place it may take.
    superseded: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False)

    def constant(self, name: str, values: ArrayLike, *, instead_of: Tensor | None = None) -> Tensor:
        """Adds a constant. It takes the name of the one that it stands `instead_of`, if nothing else reads that."""
        constant = self.builder.add_constant(name, np.asarray(values))
        if instead_of is not None:
            self.superseded[self.builder.name_of(constant)] = instead_of
        return constant

    def add(
        self,
        op: str,
        inputs: Iterable[Tensor | None],
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
    ) -> Tensor:
        """Adds a node, and returns its output. None omits an input. `name` is that of a layer that is removed."""
        return self.add_with_outputs(op, inputs, attrs, [""], name=name)[0]

    def add_with_outputs(
        self,
        op: str,
        inputs: Iterable[Tensor | None],
        attrs: Mapping[str, Any] | None,
        outputs: Sequence[str | None],
        *,
        name: str | None = None,
    ) -> list[Tensor]:
        """Adds a node, and returns its outputs. Each of `outputs` is a free name, "" to choose one, or None to omit."""
        return self.builder.add_node(op, inputs, attrs or {}, outputs, name)

    def replace(self, old: Tensor, new: Tensor) -> "Patch":
        """Gives the value of `new` to whatever reads `old`, an output of one of the layers. Returns the patch."""
        self.replacements.append((old, new))
        return self


def removed_layers(patch: Patch) -> list[Node]:
    kept = set(patch.keeps)
    return [layer for layer in patch.layers if layer not in kept]


def vanishing(patch: Patch) -> list[Tensor]:
    """Lists the outputs of the removed layers that nothing replaces."""
    replaced = {id(old) for old, _ in patch.replacements}
    return [t for layer in removed_layers(patch) for t in layer.outputs if t.name and id(t) not in replaced]
