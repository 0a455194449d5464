"""Places the boxes of each fold with Graphviz. It gets numbers and sizes only, so no name can be taken for markup."""

import itertools
import statistics
from collections.abc import Mapping
from typing import Any

import pygraphviz

from netconv.workflows.report.costs import Costs
from netconv.workflows.report.folding import Box, folded_graph

# In points, which the page takes for pixels.
_WIDTH = 216
_INPUT_HEIGHT, _LAYER_HEIGHT, _FOLD_HEIGHT = 26, 42, 60
_POINTS_PER_INCH = 72
# An edge costs Graphviz a node on every rank that it crosses. The page draws longer ones as plain curves.
_LONGEST_ROUTED = 12


def lay_out(costs: Costs) -> dict[str, Any]:
    """Describes every box. A fold has a view of its children, and a second view that includes hidden ones."""
    root = folded_graph(costs.model, costs.hidden)
    numbers = {box: number for number, box in enumerate(itertools.islice(root.walk(), 1, None))}

    def described(box: Box) -> dict[str, Any]:
        inside = list(box.walk())
        node = {"kind": box.kind, "label": box.label, "repeats": box.repeats, "is_hidden": box.is_hidden}
        node["members"] = [layer.name for layer in box.layers]
        node["operators"] = box.operators
        node["totals"] = costs.of(layer.name for each in inside for layer in each.layers)
        if box.children:
            node["children"] = [numbers[child] for child in box.children]
            has_nothing_else = all(child.is_hidden for child in box.children)
            node["view"] = _view(box, numbers, shows_hidden=has_nothing_else)
            if not has_nothing_else and any(each.is_hidden for each in inside):
                node["full_view"] = _view(box, numbers, shows_hidden=True)
        return node

    return {"root": described(root), "nodes": [described(box) for box in numbers]}


def _view(fold: Box, numbers: Mapping[Box, int], *, shows_hidden: bool) -> dict[str, Any]:
    inside = {
        child: [box for box in child.walk() if shows_hidden or not box.is_hidden]
        for child in fold.children
        if shows_hidden or not child.is_hidden
    }
    # Two folds may each read the other's results, so they are ordered by the median position of their layers.
    order = sorted(inside, key=lambda child: statistics.median([b.position for b in inside[child] if b.layers] or [0]))
    places = {box: place for place, child in enumerate(order) for box in inside[child]}
    edges = {
        (places[writer], place): in_place
        for box, place in places.items()
        for writer, in_place in (box.reads if shows_hidden else box.shown_reads).items()
        if places.get(writer, place) != place
    }
    heights = [
        _INPUT_HEIGHT if box.kind == "input" else _FOLD_HEIGHT if box.children else _LAYER_HEIGHT for box in order
    ]
    view = _placed(heights, edges)
    for box, node in zip(order, view["nodes"], strict=True):
        node["number"] = numbers[box]
    return view


def _placed(heights: list[int], edges: Mapping[tuple[int, int], bool]) -> dict[str, Any]:
    """Gives each node its centre, and each edge a path of cubic curves. Nodes without any edge form a column."""
    downward = sorted({(min(edge), max(edge)) for edge in edges} or itertools.pairwise(range(len(heights))))
    depths = [0] * len(heights)
    for tail, head in downward:
        depths[head] = max(depths[head], depths[tail] + 1)
    routed = {(tail, head) for tail, head in downward if depths[head] - depths[tail] <= _LONGEST_ROUTED}

    graph = pygraphviz.AGraph(directed=True, ranksep=0.28, nodesep=0.2, nslimit=4, mclimit=0.5)
    graph.node_attr.update(shape="box", fixedsize=True, label="", width=_WIDTH / _POINTS_PER_INCH)
    graph.edge_attr.update(arrowhead="none")
    for number, height in enumerate(heights):
        graph.add_node(number, height=height / _POINTS_PER_INCH)
    for tail, head in sorted(routed):
        graph.add_edge(tail, head, weight=50 if depths[head] == depths[tail] + 1 else 1)  # keeps a chain straight
    graph.layout("dot")
    width, bottom = map(float, graph.graph_attr["bb"].split(",")[2:])

    def points(text: str) -> list[tuple[float, float]]:
        return [(float(x), round(bottom - float(y), 1)) for x, y in (point.split(",") for point in text.split())]

    def path(tail: int, head: int) -> list[tuple[float, float]]:
        if tail > head:
            return path(head, tail)[::-1]
        return points(graph.get_edge(tail, head).attr["pos"] or "") if (tail, head) in routed else []

    centres = (points(graph.get_node(number).attr["pos"])[0] for number in range(len(heights)))
    nodes = [{"x": x, "y": y, "width": _WIDTH, "height": h} for (x, y), h in zip(centres, heights, strict=True)]
    paths = [{"from": e[0], "to": e[1], "in_place": in_place, "points": path(*e)} for e, in_place in edges.items()]
    return {"width": width, "height": bottom, "nodes": nodes, "edges": paths}
