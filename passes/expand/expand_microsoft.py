"""Replaces the operators that ONNX Runtime's optimizer and exporters write by standard ones, which can be fused."""

from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.operation import split_op
from netconv.passes.base import Match, Pass, Refusal, Stage
from netconv.passes.expand import attention, fused, normalizations, quantized, rotary
from netconv.passes.expand.contrib_layer import ContribLayer, Expansion, NoExpansionError, require

_EXPANSIONS = attention.EXPANSIONS | fused.EXPANSIONS | normalizations.EXPANSIONS | rotary.EXPANSIONS
_EXPANSIONS |= quantized.EXPANSIONS


def _expansion_of(op: str) -> Expansion | None:
    domain, name = split_op(op)
    if domain == "com.microsoft":
        return _EXPANSIONS.get(name)
    return normalizations.UNMARKED.get(name) if not domain and name != op else None


def _match(model: Model, node: Node) -> Match:
    if (expand := _expansion_of(node.op)) is None:
        return None
    layer = ContribLayer(node)
    try:
        results = expand(layer)
        layer.check_all_is_read()
        for position, old in enumerate(node.outputs):
            if old.name and position < len(results) and (new := results[position]):
                layer.patch.replace(old, new)
            elif old.name:
                require(not model.readers(old), f"its output {old.name!r} is in use")
    except NoExpansionError as error:
        return Refusal([node], str(error))
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return Refusal([node], "its options do not fit its inputs")
    return layer.patch


EXPAND_MICROSOFT = Pass(
    "expand-microsoft",
    "Decomposes ONNX Runtime's com.microsoft operators into standard ones.",
    Stage.CLEAN,
    _match,
    suits_onnx=False,
    decomposes=lambda op: _expansion_of(op) is not None,
)
