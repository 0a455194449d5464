"""Finds who imports whom inside a package, from the source alone."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

Name = tuple[str, ...]  # a dotted name, in parts


def imports_of(path: Path) -> Iterator[Name]:
    """Yields every imported name, also from inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


class ImportGraph:
    """The imports between the members of each package, which are its modules and its sub-packages.

    An import counts in the innermost package that holds both sides. So `a.b.c` importing `a.d.e` is an edge from `a.b`
    to `a.d`.
    """

    def __init__(self, modules: Mapping[Name, Path]) -> None:
        self.packages = {name[:length] for name in modules for length in range(1, len(name))}
        self.edges: dict[Name, dict[Name, Path]] = defaultdict(dict)  # with a file that has such an import
        for module, path in modules.items():
            for imported in imports_of(path):
                while imported and imported not in modules and imported not in self.packages:
                    imported = imported[:-1]
                if imported in self.packages:
                    imported = (*imported, "__init__")
                for length in range(1, len(imported) + 1):
                    if module[:length] != imported[:length]:
                        self.edges[module[:length]][imported[:length]] = path
                        break

    def cycles(self) -> list[str]:
        """Describes a shortest cycle through each package that is in one."""
        found = filter(None, map(self._cycle_through, sorted(self.packages)))
        return [" -> ".join(map(".".join, cycle)) for cycle in found]

    def _cycle_through(self, start: Name) -> list[Name] | None:
        paths = [[start]]
        seen = set()
        for path in paths:  # a breadth-first search, which appends as it goes
            for target in self.edges[path[-1]]:
                if target == start:
                    return [*path, start]
                if target not in seen:
                    seen.add(target)
                    paths.append([*path, target])
        return None
