"""Which tensors live inside the output of an in-place Concat.

The pass that marks Concats, the loader that checks the marks and the runtime that follows
them all go through this one class.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from netconv.model.categories import VIEWS


@dataclass(frozen=True)
class Home:
    """A tensor starts where input number `position` of `concat` goes."""

    concat: gs.Node
    position: int


@dataclass
class Proposal:
    homes: dict[str, Home] = field(default_factory=dict)
    copied: dict[int, str] = field(default_factory=dict)  # position -> why


@dataclass
class Placement:
    homes: dict[str, Home] = field(default_factory=dict)
    copied: dict[str, list[int]] = field(default_factory=dict)  # has a key for each in-place Concat

    def propose(self, concat: gs.Node, excluded: Mapping[int, str]) -> Proposal:
        """The most that can be placed for a Concat, given those accepted before it in execution order."""
        proposal = Proposal()
        shared = self._share_buffer(concat, excluded, proposal)
        for position, tensor in list(enumerate(concat.inputs))[shared:]:
            if obstacle := excluded.get(position) or self._obstacle(tensor, proposal):
                proposal.copied[position] = obstacle
            else:
                proposal.homes[tensor.name] = Home(concat, position)
        return proposal

    def accept(self, concat: gs.Node, proposal: Proposal) -> None:
        self.homes.update(proposal.homes)
        self.copied[concat.name] = sorted(proposal.copied)

    def forget_detached(self) -> None:
        self.homes = {name: home for name, home in self.homes.items() if home.concat.outputs}

    def _obstacle(self, tensor: gs.Tensor, proposal: Proposal) -> str | None:
        if isinstance(tensor, gs.Constant):
            return f"{tensor.name!r} is a constant"
        if not tensor.inputs:
            return f"{tensor.name!r} is an input of the model"
        if tensor.inputs[0].op in VIEWS:
            return f"{tensor.name!r} is a view: {tensor.inputs[0].op} writes nothing"
        if tensor.name in proposal.homes:
            return f"{tensor.name!r} is an input twice"
        if tensor.name in self.homes:
            return f"{tensor.name!r} already lies in {self.homes[tensor.name].concat.name!r}"
        return None

    def _share_buffer(self, concat: gs.Node, excluded: Collection[int], proposal: Proposal) -> int:
        """Shares a buffer with a Concat whose inputs start the same. Returns how many inputs that covers."""
        relatives = [
            other
            for other in concat.inputs[0].outputs
            if other.name in self.copied
            and other.outputs[0].name not in self.homes
            and _axis(other) == _axis(concat)
            and all(ours is theirs for ours, theirs in zip(concat.inputs, other.inputs, strict=False))
            and all(p in self.copied[other.name] for p in excluded if p < len(other.inputs))
        ]
        if not relatives:
            return 0
        other = max(relatives, key=lambda relative: (len(relative.inputs), relative.name))
        shorter, longer = sorted((other, concat), key=lambda node: len(node.inputs))
        proposal.homes[shorter.outputs[0].name] = Home(longer, 0)
        for position in self.copied[other.name]:
            if position < len(shorter.inputs):
                proposal.copied[position] = f"{other.name!r}, which shares the buffer, copies it too"
        return len(shorter.inputs)


def _axis(concat: gs.Node) -> int:
    axis: int = concat.attrs["axis"]
    shape = concat.outputs[0].shape
    return axis + len(shape) if axis < 0 and shape is not None else axis
