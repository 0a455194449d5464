"""Which tensors live inside the output of an in-place Concat.

The pass that marks Concats, the loader that checks the marks and the runtime that follows
them all go through this one class.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.ops.table import VIEWS


@dataclass(frozen=True)
class Home:
    """The place of a tensor inside a Concat's output. It starts where input number `position` goes."""

    concat: Node
    position: int


@dataclass
class Proposal:
    """The tensors that one Concat can have in place, and the inputs that it must copy."""

    homes: dict[str, Home] = field(default_factory=dict)
    copied: dict[int, str] = field(default_factory=dict)  # position -> why


class _Prefixes:
    """A trie of Concats by their axis and inputs. Comparing with every reader of an input would be quadratic."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._ending: dict[int, list[Node]] = defaultdict(list)
        self._passing: dict[int, list[Node]] = defaultdict(list)

    def add(self, concat: Node) -> None:
        path = self._path(concat)
        self._ending[path[-1]].append(concat)
        for prefix in path:
            self._passing[prefix].append(concat)

    def relatives(self, concat: Node, housed: Collection[str]) -> list[Node]:
        """Lists the Concats whose inputs start this one's, or start with them.

        It forgets those whose output is `housed`.
        """
        *shorter, whole = self._path(concat)
        found = []
        for others in (*(self._ending[prefix] for prefix in shorter), self._passing[whole]):
            others[:] = (other for other in others if other.outputs[0].name not in housed)
            found += others
        return found

    def _path(self, concat: Node) -> list[int]:
        """Returns a number for each prefix of the Concat's inputs."""
        path: list[int] = []
        for tensor in concat.inputs:
            key = (path[-1] if path else None, _axis(concat), tensor.name)
            path.append(self._numbers.setdefault(key, len(self._numbers)))
        return path


@dataclass
class Placement:
    homes: dict[str, Home] = field(default_factory=dict)
    copied: dict[str, list[int]] = field(default_factory=dict)  # has a key for each in-place Concat
    _prefixes: _Prefixes = field(default_factory=_Prefixes, repr=False, compare=False)

    def propose(self, concat: Node, excluded: Mapping[int, str]) -> Proposal:
        """Works out the most that can be placed for a Concat, given those accepted before it in execution order."""
        proposal = Proposal()
        shared = self._share_buffer(concat, excluded, proposal)
        for position, tensor in list(enumerate(concat.inputs))[shared:]:
            if obstacle := excluded.get(position) or self._obstacle(tensor, proposal):
                proposal.copied[position] = obstacle
            else:
                proposal.homes[tensor.name] = Home(concat, position)
        return proposal

    def accept(self, concat: Node, proposal: Proposal) -> None:
        self.homes.update(proposal.homes)
        self.copied[concat.name] = sorted(proposal.copied)
        self._prefixes.add(concat)

    def enclosing(self, names: Iterable[str]) -> set[str]:
        """Finds the Concat outputs that these tensors lie in, directly or not."""
        found: set[str] = set()
        for name in names:
            while (home := self.homes.get(name)) and (name := home.concat.outputs[0].name) not in found:
                found.add(name)
        return found

    def forget_detached(self) -> None:
        self.homes = {name: home for name, home in self.homes.items() if home.concat.outputs}

    def _obstacle(self, tensor: Tensor, proposal: Proposal) -> str | None:
        if isinstance(tensor, Constant):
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

    def _share_buffer(self, concat: Node, excluded: Collection[int], proposal: Proposal) -> int:
        """Shares a buffer with a Concat whose inputs start the same. Returns how many inputs that covers."""
        relatives = [
            other
            for other in self._prefixes.relatives(concat, self.homes)
            if {position for position in excluded if position < len(other.inputs)} <= set(self.copied[other.name])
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


def _axis(concat: Node) -> int:
    axis: int = concat.attrs["axis"]
    shape = concat.outputs[0].shape
    return axis + len(shape) if axis < 0 and shape is not None else axis
