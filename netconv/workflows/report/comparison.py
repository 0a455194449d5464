"""Sets two conversions of one source side by side, matched through the names of the source's layers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.workflows.report.costs import Costs, modules_by_time
from netconv.workflows.report.verdict import Verdict

_MODULES = 12


def require_one_source(titles: Sequence[str], models: Sequence[Model]) -> None:
    sources = []
    for title, model in zip(titles, models, strict=True):
        if model.source is None:
            raise NetconvError(f"{title} records no source, so it cannot be compared. Convert it from its ONNX file.")
        sources.append(model.source)
    first, second = sources
    if first.sha256 != second.sha256:
        origin = f"two versions of {first.path}" if first.path == second.path else f"{first.path} and {second.path}"
        raise NetconvError(
            f"{titles[0]} and {titles[1]} have different sources: {origin}. Convert one file twice to compare the "
            "results, or write a report for each."
        )


def compared(sides: Sequence[Costs], verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """Returns what the comparison shows. Each figure is a pair: the first conversion's, and the second's."""
    errors = [_own_errors(verdict) for verdict in verdicts]
    outcomes = [_outcomes(side.model) for side in sides]

    def figures(names: Sequence[str]) -> list[dict[str, Any]]:
        return [
            side.of(names) | {"error": max((own[name] for name in names if name in own), default=None)}
            for side, own in zip(sides, errors, strict=True)
        ]

    parts = _common_parts(sides)
    layers: dict[str, dict[str, Any]] = {}
    for head, names in parts.items():
        decisions = _differences(names, outcomes)
        kernels = [" + ".join(_kernels(side, names)) for side in sides]
        if decisions or any(kernels):
            sources = [name for name in names if name in sides[0].model.source_layers and name != head]
            layers[head] = {
                "name": head,
                "with": sources,
                "figures": figures(names),
                "kernels": kernels,
                "decisions": decisions,
            }
    times = {head: sum(each["ms"] for each in layer["figures"]) for head, layer in layers.items()}
    modules = [
        {"label": each.label, "layers": each.layers, "figures": figures([n for h in each.layers for n in parts[h]])}
        for each in modules_by_time(sides[0].model, times, _MODULES)
    ]
    options = _options([side.model for side in sides])
    return {"options": options, "passes": _passes(outcomes), "modules": modules, "layers": list(layers.values())}


def _common_parts(sides: Sequence[Costs]) -> dict[str, list[str]]:
    """Joins the layers that share a kernel in either conversion, since their time cannot be divided.

    A layer that a pass added joins the one that it runs in or came from. Each part has its slowest layer's name.
    """
    sources = sides[0].model.source_layers
    parts = {name: [name] for side in sides for name in side.rows}
    for side in sides:
        for row in side.rows.values():
            origins = () if row.name in sources else side.model.folded.get(row.name, ())
            host = row.absorbed_by or next((name for name in origins if name in sources), row.name)
            if host in parts and parts[host] is not parts[row.name]:
                joined = parts[host] + parts[row.name]
                parts |= dict.fromkeys(joined, joined)

    def rank(name: str) -> tuple[bool, float]:
        return name in sources, sum(side.rows[name].device_ms for side in sides if name in side.rows)

    return {max(names, key=rank): names for name, names in parts.items() if name == names[0]}


def _own_errors(verdict: Verdict) -> dict[str, float]:
    """Returns each layer's error on the reference's inputs. A mismatch without a figure counts as 1."""
    errors: dict[str, float] = {}
    for layer in verdict.layers:
        error = layer["isolated"]["error"]
        errors[layer["name"]] = max(errors.get(layer["name"], 0), 1 if error is None else error)
    return errors


def _kernels(side: Costs, names: Iterable[str]) -> Iterable[str]:
    return dict.fromkeys(side.rows[name].kernel for name in names if name in side.rows and side.rows[name].kernel)


# For each source layer and each pass that looked at it: "applied", "declined" or "disabled".
_Outcomes = dict[str, dict[str, str]]


def _outcomes(model: Model) -> _Outcomes:
    outcomes: _Outcomes = {name: {} for name in model.source_layers}
    for decision in model.decisions:
        for name in filter(outcomes.__contains__, decision.layers):
            if outcomes[name].get(decision.pass_name) != "applied":
                outcomes[name][decision.pass_name] = decision.outcome
    return outcomes


def _differences(names: Iterable[str], outcomes: Sequence[_Outcomes]) -> list[tuple[str, str, str]]:
    """Lists each pass that treated one of the layers differently, with its two outcomes."""
    found = []
    for name in names:
        first, second = (side.get(name, {}) for side in outcomes)
        found += [(rule, first.get(rule, ""), second.get(rule, "")) for rule in first | second]
    return [each for each in dict.fromkeys(found) if each[1] != each[2]]


def _passes(outcomes: Sequence[_Outcomes]) -> list[dict[str, Any]]:
    layers = defaultdict(list)
    for name in outcomes[0]:
        for difference in _differences([name], outcomes):
            layers[difference].append(name)
    return [{"pass": rule, "outcomes": pair, "layers": names} for (rule, *pair), names in layers.items()]


def _options(models: Sequence[Model]) -> list[dict[str, Any]]:
    first, second = (model.source.options if model.source else {} for model in models)
    pairs = {name: [first.get(name), second.get(name)] for name in first | second}
    return [{"name": name, "values": pair} for name, pair in pairs.items() if pair[0] != pair[1]]
