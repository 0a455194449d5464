"""Hands out names that nothing in a model has."""

from collections import Counter
from collections.abc import Iterable

from netconv.ir.operation import Operation, nested


class Names:
    """The names that a model's layers and tensors have taken, in every subgraph."""

    def __init__(self, taken: Iterable[str], operations: Iterable[Operation] = ()) -> None:
        self._taken = set(taken)
        self._tries = Counter[str]()
        for operation in nested(operations):
            self._taken.update([operation.name, *operation.outputs])
            self._taken.update(name for body in operation.subgraphs.values() for name in body.parameters)

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def fresh(self, wanted: str) -> str:
        """Takes the wanted name, or a numbered variation of it that is still free."""
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name
