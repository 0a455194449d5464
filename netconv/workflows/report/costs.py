"""Adds up the time, FLOPs and weights of any set of layers, and finds the layers that are not worth showing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from netconv.analysis.dependence import independent_tensors
from netconv.analysis.modules import Module, cut, module_tree
from netconv.ir.assembly import released
from netconv.ir.fusion import head_of, kind_of_group
from netconv.ir.graph import Model
from netconv.ir.half import half_values
from netconv.ir.node import Constant
from netconv.ir.operation import Operation
from netconv.ir.ops.table import VIEWS
from netconv.workflows.benchmark.profile import LayerProfile

Hidden = Literal["shapes", "unused"]
Weights = dict[str, dict[str, int]]  # for each layer, the bytes of each constant that it reads


def weights_by_layer(model: Model) -> Weights:
    """Finds the weights that each layer reads, directly or after they are dequantized or reshaped.

    Call it before a session opens, since that packs the weights.
    """
    carried = {t.name: {t.name: _stored_bytes(t)} for t in model.tensors() if isinstance(t, Constant)}
    weights: Weights = {}
    for layer in (released(layer) for group in model.all_layers() for layer in group):
        weights[layer.name] = {name: size for each in layer.inputs for name, size in carried.get(each, {}).items()}
        if all(name in carried for name in layer.inputs if name):
            carried |= dict.fromkeys(filter(None, layer.outputs), weights[layer.name])
    return weights


def _stored_bytes(constant: Constant) -> int:
    if (half := half_values(constant)) is not None:
        return half.nbytes
    count = math.prod(constant.shape)
    return math.ceil(count / 2) if constant.dtype.name in ("int4", "uint4") else count * constant.dtype.itemsize


class Costs:
    def __init__(self, model: Model, rows: Sequence[LayerProfile], weights: Weights) -> None:
        self.model = model
        self.rows = {row.name: row for row in rows}
        self._weights = weights
        self.hidden = _hidden(model, rows)
        self._patterns = {
            head_of(group).name: pattern for group in model.all_layers() if (pattern := pattern_of(group))
        }

    def operator_of(self, name: str) -> str:
        """Returns the layer's type or, for the head of a fused pattern such as attention, that pattern."""
        return self._patterns.get(name) or self.rows[name].type

    def of(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns the layers' totals. A weight counts once, however many of them read it."""
        rows = [self.rows[name] for name in names if name in self.rows]
        weights = {name: size for row in rows for name, size in self._weights.get(row.name, {}).items()}
        return {
            "ms": sum(row.device_ms for row in rows),
            "flops": sum(row.flops for row in rows),
            "bytes": sum(weights.values()),
            "layers": sum(row.name not in self.hidden and bool(row.rank or row.name in self._weights) for row in rows),
        }

    def by_module(self, most: int) -> list[dict[str, Any]]:
        times = {name: row.device_ms for name, row in self.rows.items() if row.rank}
        modules = modules_by_time(self.model, times, most)
        return [{"label": each.label, "name": each.name, "ms": self.of(each.layers)["ms"]} for each in modules]

    def by_operator(self) -> list[dict[str, Any]]:
        """Adds up the time by operator. A fused group counts as its head's operator."""
        names = defaultdict(list)
        for row in self.rows.values():
            if row.rank:
                names[self.operator_of(row.name)].append(row.name)
        return [{"label": operator, "ms": self.of(layers)["ms"]} for operator, layers in names.items()]


def pattern_of(group: Sequence[Operation]) -> str | None:
    kind = kind_of_group(group)
    return None if kind == "sequential" else kind


def modules_by_time(model: Model, times: Mapping[str, float], most: int) -> list[Module]:
    """Divides the layers among a few modules. Returns none if the source names none."""
    tree = module_tree(model, times)
    return cut(tree, most, times) if tree.children else []


def _hidden(model: Model, rows: Sequence[LayerProfile]) -> dict[str, Hidden]:
    """Finds the views, the arithmetic on shapes and constants, and the layers that are gone. None takes any time."""
    independent = independent_tensors(model)
    timed = {row.name for row in rows if row.rank or row.status == "UNSUPPORTED"}
    evaluated = {row.name for row in rows if row.status == "FOLDED"}  # on the host, when shapes are bound
    present = set()  # the layers that the model still has, or has folded into those
    idle = set()
    for group in model.all_layers():
        names = {name for layer in group for name in (layer.name, *model.folded.get(layer.name, ()))}
        last = group[-1]
        is_view = all(layer.op in VIEWS for layer in group)
        on_shapes = last.name in evaluated or independent.issuperset(filter(None, last.outputs))
        if (is_view or on_shapes) and not last.subgraphs and timed.isdisjoint(layer.name for layer in group):
            idle |= names - timed
        present |= names
    hidden: dict[str, Hidden] = dict.fromkeys(idle, "shapes")
    for row in rows:
        if row.name not in present and not row.rank and row.absorbed_by not in timed:
            hidden[row.name] = "shapes" if row.status == "FOLDED" else "unused"
    return hidden
