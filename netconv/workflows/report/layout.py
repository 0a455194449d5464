"""Places a model's layers with Graphviz. It gets numbers and sizes only, so no name can be taken for markup."""

from typing import Any

import pygraphviz

from netconv.ir.graph import Model

WIDTH, LINE_HEIGHT = 200, 16  # in points, which the page takes for pixels
_POINTS_PER_INCH = 72
# An edge costs Graphviz a node on every rank that it crosses. The page draws longer ones as plain curves.
_LONGEST_ROUTED = 12


def lay_out(model: Model) -> dict[str, Any]:
    """A node for each input and each fused group, with its centre. An edge is a path of cubic curves."""
    nodes: list[dict[str, Any]] = [{"kind": "input", "members": [tensor.name]} for tensor in model.graph.inputs]
    writers = {tensor.name: number for number, tensor in enumerate(model.graph.inputs)}
    edges: dict[tuple[int, int], bool] = {}  # whether the value is written in place
    depths = [0] * len(nodes)
    shorter = {
        home.concat.name: node
        for node in model.graph.nodes
        if (home := model.placement.homes.get(node.outputs[0].name)) and node.outputs[0] not in home.concat.inputs
    }
    for number, group in enumerate(model.layers(), len(nodes)):
        copied = model.placement.copied.get(group[0].name)
        kind = "in-place" if copied is not None else "fused" if len(group) > 1 else "single"
        nodes.append({"kind": kind, "members": [node.name for node in group]})
        read = [(position, t.name) for node in group for position, t in enumerate(node.inputs) if t.name in writers]
        # Concats that share a buffer would repeat each other's edges.
        if (prefix := shorter.get(group[0].name)) and prefix.outputs[0].name in writers:
            read = [(0, prefix.outputs[0].name), *(edge for edge in read if edge[0] >= len(prefix.inputs))]
        edges |= {(writers[name], number): copied is not None and position not in copied for position, name in read}
        depths.append(1 + max((depths[writers[name]] for _, name in read), default=0))
        writers |= {tensor.name: number for tensor in group[-1].outputs if tensor.name}

    graph = pygraphviz.AGraph(directed=True, ranksep=0.25, nodesep=0.2, nslimit=4, mclimit=0.5)
    graph.node_attr.update(shape="box", fixedsize=True, label="", width=WIDTH / _POINTS_PER_INCH)
    graph.edge_attr.update(arrowhead="none")
    for number, node in enumerate(nodes):
        node |= {"width": WIDTH, "height": LINE_HEIGHT * len(node["members"]) + 10}
        graph.add_node(number, height=node["height"] / _POINTS_PER_INCH)
    routed = {(tail, head) for tail, head in edges if depths[head] - depths[tail] <= _LONGEST_ROUTED}
    for tail, head in sorted(routed):
        graph.add_edge(
            tail, head, weight=50 if depths[head] == depths[tail] + 1 else 1
        )  # keeps the main chain straight
    graph.layout("dot")
    width, height = map(float, graph.graph_attr["bb"].split(",")[2:])

    def points(text: str) -> list[tuple[float, float]]:
        return [(float(x), round(height - float(y), 1)) for x, y in (point.split(",") for point in text.split())]

    for number, node in enumerate(nodes):
        ((node["x"], node["y"]),) = points(graph.get_node(number).attr["pos"])
    paths = [
        {"from": edge[0], "to": edge[1], "in_place": in_place}
        | {"points": points(graph.get_edge(*edge).attr["pos"] or "") if edge in routed else []}
        for edge, in_place in edges.items()
    ]
    return {"width": width, "height": height, "line_height": LINE_HEIGHT, "nodes": nodes, "edges": paths}
