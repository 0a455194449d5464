"""Turns what a user types into the names of source layers."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from netconv.base.errors import NetconvError, suggestion
from netconv.ir.records import SourceLayer


class LayerIndex:
    def __init__(self, layers: Iterable[SourceLayer]) -> None:
        own: dict[str, set[str]] = {}
        tensors: dict[str, set[str]] = defaultdict(set)
        modules: dict[str, set[str]] = defaultdict(set)
        for layer in layers:
            own[layer.name] = {layer.name}
            for tensor in layer.tensors:
                tensors[tensor].add(layer.name)
            for module in layer.modules:
                parts = module.split(".")
                for depth in range(1, len(parts) + 1):
                    modules[".".join(parts[:depth])].add(layer.name)
        # Where one text is several kinds of name, a layer's own wins, then a tensor's.
        self._layers = {**modules, **tensors, **own}

    def select(self, selectors: str, option: str) -> set[str]:
        """The layers that a comma-separated list selects. `option` is how errors refer to it."""
        if selectors in self._layers or selectors.startswith("re:") or "," not in selectors:
            return self._select_one(selectors, option)
        # A regular expression may hold commas, so it takes the rest of the text.
        names, *expression = re.split(r",\s*(?=re:)", selectors, maxsplit=1)
        parts = [part.strip() for part in names.split(",") if part.strip()] + expression
        return set().union(*(self._select_one(part, option) for part in parts or [selectors]))

    def _select_one(self, selector: str, option: str) -> set[str]:
        if selector in self._layers:
            return self._layers[selector]
        if selector.startswith("re:"):
            try:
                expression = re.compile(selector.removeprefix("re:"))
            except re.error as error:
                raise NetconvError(f"{option}: {selector!r} is not a regular expression: {error}.") from error
            matches = [name for name in self._layers if expression.search(name)]
        else:
            matches = [name for name in self._layers if fnmatchcase(name, selector)]
        if not matches:
            nearest = suggestion(selector, self._layers) or " `netconv inspect --full` lists the layers."
            raise NetconvError(f"{option}: no layer matches {selector!r}.{nearest}")
        return set().union(*(self._layers[name] for name in matches))
