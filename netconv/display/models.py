"""What `inspect` prints for a model."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from rich import filesize

from netconv.base.errors import abridged
from netconv.display.blocks import MAX_COLUMNS, Block, Blocks, Line, Listing, NamedTable, Table, Wrapped
from netconv.display.screen import COLUMNS, Figures, breakdown_tables, height, lines_left, listing, sentence, shortened
from netconv.formats.native.attributes import Json
from netconv.ir.graph import Model
from netconv.ir.operation import split_op
from netconv.ir.types import Dimensions, shape_text
from netconv.workflows.conversion.summary import LayerDescription, LayerHistory, ModelDescription
from netconv.workflows.conversion.totals import Part, Totals, by_layer, by_module, by_operator, converted_parts

_LONGEST_NAME = 30
_LONGEST_SIZE_NAME = 15  # in the table of layers


def model_blocks(path: Path, model: Model, description: ModelDescription, *, in_full: bool) -> Blocks:
    """A summary that fits a screen. It lists the layers themselves if they fit too."""
    parts = converted_parts(model, {layer["name"]: layer["flops"] for layer in description["layers"]})
    head: list[Block] = [listing(shortened(path.name, _LONGEST_NAME), _totals(model, description, parts))]
    head += _signature(model, description)
    if problems := [shortened(entry["problem"], COLUMNS) for entry in description["unsupported"]]:
        head.append(listing("netconv cannot run", problems, 2))
    foot = sentence("--full lists all layers, and --layer NAME tells what happened to one.")
    lines = lines_left(*head, foot)
    layers = _layer_table(model, description["layers"], MAX_COLUMNS if in_full else COLUMNS)
    yield from head
    if not in_full and len(parts) == len(description["layers"]) and len(parts) < lines and height([layers]) < lines:
        yield from (Line(), layers)
    else:
        yield from _breakdown(model, parts, lines, has_flops=bool(description["flops"]))
    yield from _full_lists(layers, description) if in_full else (foot,)


def size_on_disk(files: Iterable[Path]) -> str:
    """Returns the files' total size as text, which is empty if one is no ordinary file, such as a pipe."""
    distinct = set(files)
    if not distinct or not all(file.is_file() for file in distinct):
        return ""
    return filesize.decimal(sum(file.stat().st_size for file in distinct))


def _signature(model: Model, description: ModelDescription) -> Blocks:
    """Lists the first inputs and outputs, and any names for --input-shape that those inputs do not show."""
    states = {*model.training_states, *(state.output for state in model.training_states.values())}
    inputs, outputs = (
        listing(title, [_tensor_text(each, _LONGEST_NAME) for each in tensors if each["name"] not in states], 2)
        for title, tensors in (("Inputs", description["inputs"]), ("Outputs", description["outputs"]))
    )
    yield from (inputs, outputs)
    sizes = {dim: None for each in description["inputs"] for dim in each.get("shape") or () if isinstance(dim, str)}
    if not all(re.search(rf"[\[ ]{re.escape(name)}[\],]", inputs.text) for name in sizes):
        yield listing("Named sizes", [shortened(name, COLUMNS) for name in sizes], 2)


def _totals(model: Model, description: ModelDescription, parts: Sequence[Part]) -> list[str]:
    inner = len(parts) - len(description["layers"])
    trained = sum(state.initial.size for state in model.training_states.values() if state.initial is not None)
    facts = [
        f"{len(parts):,} layers" + (f" ({inner:,} in branches and loops)" if inner else ""),
        f"{description['parameters'] + trained:,} parameters",
    ]
    if description["flops"] is None:
        facts.append("FLOPs need --input-shape")
    elif description["flops"] or not inner:  # those of a branch that the data chooses are not counted
        facts.append(f"{description['flops']:,} FLOPs")
    if size := size_on_disk(model.read_from):
        facts.insert(0, size)
    return ["a training step", *facts] if model.training_states else facts


def _breakdown(model: Model, parts: list[Part], lines: int, *, has_flops: bool) -> Blocks:
    whole = Totals.of(part.totals for part in parts)
    figures: Figures = {"layers": lambda own: f"{own.layers:,}", "parameters": lambda own: _rounded(own.parameters)}
    if has_flops:
        figures = {**figures, "of FLOPs": lambda own: _share(own.flops, whole.flops)}
    first = "module", partial(by_module, model, parts)
    if not by_module(model, parts, lines):
        first = "layer", partial(by_layer, parts)
    return breakdown_tables(first, ("operator", partial(by_operator, parts)), figures, lines)


def _share(own: int, whole: int) -> str:
    if own < whole / 1000:
        return "<0.1%" if own else ""
    return f"{own / whole:.1%}"


def _rounded(count: int) -> str:
    for unit, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return str(count or "")


def _full_lists(layers: Table, description: ModelDescription) -> Blocks:
    yield from (Line(), layers, Line())
    for title, tensors in (("Inputs", description["inputs"]), ("Outputs", description["outputs"])):
        yield Listing(title, [*map(_tensor_text, tensors)])
    for entry in description["unsupported"]:
        yield Line(f"netconv cannot run {entry['problem']}: {abridged(map(repr, entry['layers']))}")


def _layer_table(model: Model, layers: Sequence[LayerDescription], width: int) -> Table:
    operators = {name: layer.type for name, layer in model.source_layers.items()}
    operators |= {node.name: split_op(node.op)[1] for node in model.graph.nodes}

    def counted(names: Sequence[str]) -> str:
        counts = Counter(operators.get(name, name) for name in names)
        return ", ".join(f"{op}({count})" if count > 1 else op for op, count in counts.items())

    def rewrites(layer: LayerDescription) -> str:
        listed = {"folded": layer["folded"], "fused": layer["fused"]}
        parts = [f"{key} {counted(names)}" for key, names in listed.items() if names]
        return "in place" if layer["in_place"] else "; ".join(parts)

    rows = (
        [
            *(layer["name"], layer["type"], _shape_text(layer["shape"], _LONGEST_SIZE_NAME)),
            *(f"{count:,}" if count else "" for count in (layer["parameters"], layer["flops"])),
            rewrites(layer),
        ]
        for layer in layers
    )
    return NamedTable(["layer", "type", "output", "parameters>", "FLOPs>", "rewrites"], rows, width=width)


def _tensor_text(tensor: Json, longest_name: int = sys.maxsize) -> str:
    name = shortened(tensor["name"], longest_name)
    if "container" in tensor:
        return f"{name} {str(*tensor['container']).removesuffix('Type')}"
    return f"{name} {tensor['dtype'] or '?'}{_shape_text(tensor['shape'], longest_name)}"


def _shape_text(shape: Dimensions | None, longest_name: int) -> str:
    return shape_text(shape and tuple(shortened(dim, longest_name) if isinstance(dim, str) else dim for dim in shape))


def history_blocks(histories: Iterable[LayerHistory]) -> Blocks:
    for layer in histories:
        reason = f", {layer['reason']}" if layer["reason"] else ""
        yield Wrapped(f"{layer['name']} ({layer['type']}): {layer['status']}{reason}")
        for decision in layer["decisions"]:
            reason = f": {decision['reason']}" if decision["reason"] else ""
            layers = ", ".join(decision["layers"])
            yield Wrapped(f"  {decision['pass']} {decision['outcome']} on {layers}{reason}", indent="    ")
        if not layer["decisions"]:
            yield Line("  No pass matched it.")
