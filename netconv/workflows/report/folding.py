"""Folds a model's graph into boxes that can be opened: modules, repeated blocks, branches and loops."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from netconv.analysis.modules import Module, module_tree
from netconv.ir.assembly import released
from netconv.ir.fusion import head_of
from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.ops.table import VIEWS
from netconv.workflows.report.costs import pattern_of

_MOST_LOOSE = 6  # if more layers stand beside modules, they get a fold of their own
_MOST_UNFOLDED = 16  # parallel layers are folded only in a view with more layers than this
_FEWEST_PARALLEL = 6
_MOST_INPUTS = 3


@dataclass(eq=False)
class Box:
    """An input, a fused group of layers, or a fold that holds other boxes. An If or a loop is a layer and a fold."""

    kind: Literal["input", "single", "fused", "in-place", "module", "repeated"]
    label: str
    layers: Sequence[Operation] = ()
    children: list["Box"] = field(default_factory=list)
    repeats: int = 1
    reads: dict["Box", bool] = field(default_factory=dict)  # each writer, and whether it writes in place
    shown_reads: dict["Box", bool] = field(default_factory=dict)  # the same, with hidden views looked through
    position: int = 0  # in the order of execution
    depth: int = 0
    is_hidden: bool = False

    @property
    def operators(self) -> str:
        """Says what the box's own layers compute. It leaves out those before the head, which only dequantize."""
        if not self.layers:
            return ""
        from_head = self.layers[self.layers.index(head_of(self.layers)) :]
        return pattern_of(self.layers) or " + ".join(layer.op for layer in from_head)

    def walk(self) -> Iterator["Box"]:
        yield self
        for child in self.children:
            yield from child.walk()


def folded_graph(model: Model, hidden: Collection[str]) -> Box:
    """Returns the box of the whole model."""
    inputs = [Box("input", tensor.name) for tensor in model.graph.inputs]
    boxes = _connected_boxes(model, inputs, hidden)
    if len(inputs) > _MOST_INPUTS:
        inputs = [Box("input", f"{len(inputs)} inputs", children=inputs)]
    groups = [[Operation.of(node) for node in group] for group in model.layers()]
    return _fold("", [*inputs, *_Folder(model, boxes).graph(groups)])


def _connected_boxes(model: Model, inputs: Sequence[Box], hidden: Collection[str]) -> dict[str, Box]:
    """Makes a box for each group, under the name of its head."""
    writers = {box.label: box for box in inputs}
    boxes = {}
    views = set()
    # For each Concat that extends another in the same buffer: that shorter Concat.
    shorter = {
        home.concat.name: node
        for node in model.graph.nodes
        if (home := model.placement.homes.get(node.outputs[0].name)) and node.outputs[0] not in home.concat.inputs
    }
    for number, group in enumerate(model.all_layers(), 1):
        name = head_of(group).name
        copied = model.placement.copied.get(group[0].name)  # the inputs that an in-place Concat still copies
        box = Box("in-place" if copied is not None else "fused" if len(group) > 1 else "single", name, group)
        read = [(position, each) for layer in group for position, each in enumerate(layer.inputs) if each in writers]
        # One edge from the shorter Concat replaces the edges that both have.
        if (prefix := shorter.get(group[0].name)) and prefix.outputs[0].name in writers:
            read = [(0, prefix.outputs[0].name), *(edge for edge in read if edge[0] >= len(prefix.inputs))]
        box.reads = {writers[each]: copied is not None and position not in copied for position, each in read}
        for writer, in_place in box.reads.items():
            if writer in views:
                box.shown_reads |= writer.shown_reads
            elif not writer.is_hidden:
                box.shown_reads[writer] = in_place
        box.position = number
        box.depth = 1 + max((writer.depth for writer in box.reads), default=0)
        box.is_hidden = name in hidden
        if box.is_hidden and group[0].op in VIEWS:
            views.add(box)
        writers |= dict.fromkeys(filter(None, group[-1].outputs), box)
        boxes[name] = box
    return boxes


def _fold(label: str, children: list[Box], repeats: int = 1) -> Box:
    is_hidden = all(child.is_hidden for child in children)
    return Box("repeated" if repeats > 1 else "module", label, children=children, repeats=repeats, is_hidden=is_hidden)


class _Folder:
    def __init__(self, model: Model, boxes: dict[str, Box]) -> None:
        self._model = model
        self._boxes = boxes

    def graph(self, groups: Sequence[Sequence[Operation]]) -> list[Box]:
        """Folds the main graph or a subgraph. A module that has most of its layers is open from the start."""
        heads = [head_of(group) for group in groups]
        for head in heads:
            bodies = [_fold(key, self.graph(body.layers())) for key, body in released(head).subgraphs.items()]
            self._boxes[head.name].children = bodies[0].children if len(bodies) == 1 else bodies
        tree = module_tree(self._model, (head.name for head in heads))
        modules = list(tree.children)
        while main := next((each for each in modules if _is_main(each, tree)), None):
            modules = [*(each for each in modules if each is not main), *main.children]
        return self._contents(tree, modules)

    def _contents(self, module: Module, children: Sequence[Module]) -> list[Box]:
        taken = {name for child in children for name in child.layers}
        loose = _with_parallel_folded([self._boxes[name] for name in module.layers if name not in taken])
        modules = [box for child in children for box in self._boxes_of(child)]
        if any(box.children and not box.is_hidden for box in modules) and _shown(loose) > _MOST_LOOSE:
            loose = [_fold("other layers", loose)]
        return [*modules, *loose]

    def _boxes_of(self, module: Module) -> list[Box]:
        """A module gets no fold if that would show a single box."""
        contents = self._contents(module, module.children)
        is_single = len(contents) == 1 or _shown(contents) == 1
        return contents if is_single else [_fold(module.name, contents, module.repeats)]


def _shown(boxes: Sequence[Box]) -> int:
    return sum(not box.is_hidden for box in boxes)


def _is_main(module: Module, tree: Module) -> bool:
    return bool(module.children) and module.repeats == 1 and 2 * len(module.layers) > len(tree.layers)


def _with_parallel_folded(boxes: list[Box]) -> list[Box]:
    """Folds layers of one kind that stand side by side, as where an exporter has unrolled a loop over classes."""
    if len(boxes) <= _MOST_UNFOLDED:
        return boxes
    alike = defaultdict(list)
    for box in boxes:
        alike[box.depth, box.is_hidden, box.operators].append(box)
    folded = []
    for (_, _, label), members in alike.items():
        folded += [_fold(label, members, len(members))] if len(members) >= _FEWEST_PARALLEL else members
    return folded
