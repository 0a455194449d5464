"""Groups layers by the modules that the source names, such as `layer1.0.conv1`."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from netconv.ir.graph import Model
from netconv.ir.records import SourceLayer

_DEEPEST = 32  # the tree is built by recursion
_Structure = set[tuple[str, str]]  # the innermost modules of a block, by relative path, with their operators


@dataclass(frozen=True)
class Module:
    """A module, or a run of blocks that are built alike. Those blocks are then its children."""

    name: str  # a path such as `h.0.attn`, or `h.0-5` for a run. The whole model has an empty one.
    layers: tuple[str, ...]  # with those of its children
    children: tuple["Module", ...] = ()
    repeats: int = 1  # the number of blocks in a run
    is_rest: bool = False  # in a cut: the layers of the module that no other row has

    @property
    def label(self) -> str:
        if self.is_rest:
            return f"{self.name} (other layers)".lstrip()
        return f"{self.name} ({self.repeats} blocks)" if self.repeats > 1 else self.name or "(all layers)"


def layer_modules(model: Model) -> dict[str, str]:
    """Returns the module path of each layer of the source, and of each that a pass added. It is empty if unknown."""
    paths = {
        name: ".".join([*filter(None, _path_of(layer).split("."))][:_DEEPEST])
        for name, layer in model.source_layers.items()
    }
    for layer in model.operations():
        if layer.name not in paths:
            origins = (paths.get(name) for name in model.folded.get(layer.name, ()))
            paths[layer.name] = next(filter(None, origins), "")
    return paths


def _path_of(layer: SourceLayer) -> str:
    if not layer.modules:
        # TensorFlow writes `scope/scope/Op`, and TensorFlow Lite joins the names of fused layers with semicolons.
        return layer.name.partition(";")[0].rpartition("/")[0].replace("/", ".")
    first, last = layer.modules[0], layer.modules[-1]
    # A convolution that the exporter folded carries the path of the BatchNorm beside it. Its weight has its own.
    is_beside = first.rpartition(".")[0] == last.rpartition(".")[0]
    return last if is_beside and layer.type.startswith("Conv") and not layer.name.startswith("/") else first


def module_tree(model: Model, layers: Iterable[str]) -> Module:
    """Arranges the given layers by module, in their order. The root has no children if no layer has a module.

    A module that only wraps one other gives its place to that one.
    """
    paths, names = layer_modules(model), tuple(layers)
    structures = _structures(model, paths)

    def children_of(path: str, members: Iterable[str]) -> tuple[Module, ...]:
        inside, prefix = defaultdict(list), f"{path}." if path else ""
        for name in members:
            if part := paths.get(name, "").removeprefix(path).removeprefix(".").partition(".")[0]:
                inside[prefix + part].append(name)
        children = []
        for _, run in itertools.groupby(inside, likeness):
            block_paths = list(run)
            blocks = tuple(module_at(block, tuple(inside[block])) for block in block_paths)
            children.append(_run_of(block_paths, blocks) if len(blocks) > 1 else blocks[0])
        return tuple(children)

    def likeness(path: str) -> object:
        return (re.sub(r"\d+", "", path), structures[path]) if path in structures else path

    def module_at(path: str, members: tuple[str, ...]) -> Module:
        children = children_of(path, members)
        is_wrapper = len(children) == 1 and len(children[0].layers) == len(members)
        return children[0] if is_wrapper else Module(path, members, children)

    return Module("", names, children_of("", names))


def _structures(model: Model, paths: Mapping[str, str]) -> dict[str, _Structure]:
    """Describes each module that holds others. Its own layers do not count, since a first block often has more."""
    outer = {path: [path[: dot.start()] for dot in re.finditer(r"\.", path)] for path in set(paths.values())}
    structures: dict[str, _Structure] = {holder: set() for holders in outer.values() for holder in holders}
    for name, layer in model.source_layers.items():
        if (path := paths[name]) not in structures and layer.type not in ("Constant", "Identity"):
            for holder in outer[path]:
                structures[holder].add((path.removeprefix(holder), layer.type))
    return structures


def _run_of(paths: list[str], blocks: tuple[Module, ...]) -> Module:
    layers = tuple(name for block in blocks for name in block.layers)
    return Module(f"{paths[0]}-{paths[-1].rpartition('.')[2]}", layers, blocks, len(blocks))


def cut(tree: Module, rows: int, costs: Mapping[str, float] | None = None) -> list[Module]:
    """Picks at most `rows` modules that together hold each layer once, by opening the costliest ones first.

    Without `costs`, or if they are all zero, each layer counts as one. A run of blocks stays closed unless it has more
    than half of the cost.
    """
    weights = costs if costs and any(costs.values()) else dict.fromkeys(tree.layers, 1)

    def cost(module: Module) -> float:
        return sum(weights.get(name, 0) for name in module.layers)

    chosen, half = [tree], cost(tree) / 2
    while True:
        room = rows - len(chosen) + 1
        for module in sorted((module for module in chosen if module.children), key=cost, reverse=True):
            parts = _opened(module, module.children)
            if cost(module) > half and len(parts) > room > 1 and module.repeats == 1:
                costliest = sorted(module.children, key=cost, reverse=True)[: room - 1]
                parts = _opened(module, [child for child in module.children if child in costliest])
            if len(parts) <= room and (module.repeats == 1 or cost(module) > half):
                position = chosen.index(module)
                chosen[position : position + 1] = parts
                break
        else:
            return chosen


def _opened(module: Module, children: Iterable[Module]) -> list[Module]:
    parts = list(children)
    taken = {name for child in parts for name in child.layers}
    rest = tuple(name for name in module.layers if name not in taken)
    return [*parts, Module(module.name, rest, is_rest=True)] if rest else parts
