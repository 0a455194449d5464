"""Adds up a model's layers, weights and FLOPs by module and by operator, in a given number of rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from netconv.analysis.modules import cut, module_tree
from netconv.ir.fusion import head_of
from netconv.ir.graph import Model
from netconv.ir.operation import Operation, nested, split_op
from netconv.ir.ops.table import record_of

_PREPARING = ("DequantizeLinear", "Transpose", "Cast")  # they pass a weight on to the layer that computes with it


class Totals(NamedTuple):
    source_layers: int = 0
    layers: int = 0  # a fused group counts as one, and so does each layer inside a branch or a loop
    parameters: int = 0
    weight_bytes: int = 0
    flops: int = 0

    @classmethod
    def of(cls, parts: Iterable["Totals"]) -> "Totals":
        return cls(*map(sum, zip(*parts, strict=True)))


class Part(NamedTuple):
    """A layer of the source, or one of the converted model."""

    name: str
    type: str  # without its domain, as the source's layers record it
    totals: Totals


Row = tuple[str, Totals]


def source_parts(model: Model) -> list[Part]:
    return [Part(name, layer.type, Totals(source_layers=1)) for name, layer in model.source_layers.items()]


def converted_parts(model: Model, flops: Mapping[str, int | None], *, keeps_groups: bool = True) -> list[Part]:
    """A weight counts for its first reader alone. The weights that a training step holds as states count too."""
    uncounted = {name: [values] for name, values in model.constants().items()}
    uncounted |= {name: [state.initial] for name, state in model.training_states.items() if state.initial is not None}
    outputs = {tensor.name for tensor in model.graph.outputs}

    def part(head: Operation, members: Sequence[Operation]) -> Part:
        prepares_weight = len(members) == 1 and head.op in _PREPARING and head.inputs[0] in uncounted
        weights = [each for member in members for name in member.inputs for each in uncounted.pop(name, ())]
        if prepares_weight and head.outputs[0] not in outputs:
            uncounted[head.outputs[0]], weights = weights, []
        sizes = sum(weight.size for weight in weights), sum(weight.nbytes for weight in weights)
        # A group's FLOPs are those of its products, also where it is named after a layer before them.
        kind = next((each.op for each in (head, *members) if record_of(each.op).flops), head.op)
        return Part(head.name, split_op(kind)[1], Totals(0, 1, *sizes, flops.get(head.name) or 0))

    parts = []
    for group in model.layers() if keeps_groups else ([node] for node in model.graph.nodes):
        head, *inner = nested([Operation.of(head_of(group))])
        # A branch or a loop lists all that its body reads, so it comes after the layers that really read it.
        parts += [part(each, [each]) for each in sorted(inner, key=lambda each: bool(each.subgraphs))]
        parts.append(part(head, [*map(Operation.of, group)]))
    return parts


def by_module(model: Model, parts: list[Part], rows: int) -> list[Row]:
    """The modules come in the model's order. There are none if the names do not tell several apart."""
    by_name = _added((part.name, part.totals) for part in parts)
    whole = Totals.of(by_name.values())
    modules = cut(module_tree(model, by_name), rows, {name: _cost(own, whole) for name, own in by_name.items()})
    if len(modules) < 2:
        return []
    return [(module.label, Totals.of(by_name[name] for name in module.layers)) for module in modules]


def by_operator(parts: list[Part], rows: int) -> list[Row]:
    return _costliest(_added((part.type, part.totals) for part in parts), rows, "operators")


def by_layer(parts: list[Part], rows: int) -> list[Row]:
    return _costliest(_added((part.name, part.totals) for part in parts), rows, "layers")


def _added(rows: Iterable[Row]) -> dict[str, Totals]:
    groups = defaultdict(list)
    for label, totals in rows:
        groups[label].append(totals)
    return {label: Totals.of(group) for label, group in groups.items()}


def _costliest(by_label: Mapping[str, Totals], rows: int, kind: str) -> list[Row]:
    """The last row adds up whatever does not fit. What the conversion has removed comes after all that is left."""
    whole = Totals.of(by_label.values())._replace(source_layers=0)
    ranked = sorted(by_label.items(), key=lambda row: (-_cost(row[1], whole), -row[1].source_layers))
    if len(ranked) <= rows:
        return ranked
    rest = [totals for _, totals in ranked[rows - 1 :]]
    return [*ranked[: rows - 1], (f"({len(rest):,} other {kind})", Totals.of(rest))]


def _cost(own: Totals, whole: Totals) -> float:
    """Adds a row's shares of each total, so that many small layers can rank as high as a few large ones."""
    return sum(amount / total for amount, total in zip(own, whole, strict=True) if total)
