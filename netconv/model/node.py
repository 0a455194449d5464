"""graphsurgeon's node, made cheap to rewire where a tensor has thousands of readers or a node as many inputs."""

from collections import defaultdict
from typing import Any

import onnx_graphsurgeon as gs


class Node(gs.Node):  # type: ignore[misc]
    # graphsurgeon finds a node among a tensor's readers with `==`, which would compare all that both nodes hold.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The positions of each input. Any pass may have changed them since, so they are checked before use.
        self._last_seen: dict[str, list[int]] = defaultdict(list)

    def replace_input(self, old: gs.Tensor, new: gs.Tensor, count: int) -> None:
        """Reads `new` at each of the `count` positions where it reads `old`."""
        positions = {p for p in self._last_seen.pop(old.name, ()) if p < len(self.inputs) and self.inputs[p] is old}
        if len(positions) < count:
            self._last_seen.clear()
            for position, tensor in enumerate(self.inputs):
                self._last_seen[tensor.name].append(position)
            positions = {p for p in self._last_seen.pop(old.name) if self.inputs[p] is old}
        for position in positions:
            self.inputs[position] = new
        self._last_seen[new.name] += positions
