"""Runs softmax(Q K' * scale + mask) V as one kernel, which never stores the matrix of scores.

Any elementwise layers may stand before and after the softmax, so masks may be added or chosen by Where. The group
also takes a factor on the queries or the keys, and the Reshape that repeats keys and values for grouped heads.
"""

from netconv.ir.graph import Model, producer
from netconv.ir.inference import known_of
from netconv.ir.node import Node, Tensor
from netconv.ir.ops.table import ELEMENTWISE, VIEWS
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fuse.joining import as_chain, is_single

_BETWEEN = (ELEMENTWISE - {"BatchNormalization"}) | {"Identity", "Reshape"}
_LONGEST_STRETCH = 12
_MOST_DETOUR = 24


def _match(model: Model, node: Node) -> Match:
    rank = len(node.inputs[0].shape or ()) if node.op == "Softmax" else 0
    if node.op != "Softmax" or node.attrs.get("axis", -1) not in (-1, rank - 1):
        return None
    scoring, weighting = _up_to_product(node.inputs[0], _LONGEST_STRETCH), _down_to_product(node)
    if not scoring or not weighting:
        return None
    members = {*scoring, node, *weighting}
    for operand, may_scale in (*((tensor, True) for tensor in scoring[0].inputs), (weighting[-1].inputs[1], False)):
        members |= _worth_taking(model, operand, members, may_scale=may_scale)
    members |= {layer for member in members - {weighting[-1]} for layer in _detours(model, member, members) or ()}
    return as_chain(model, members, weighting[-1])


def _up_to_product(tensor: Tensor, reach: int) -> list[Node]:
    """The product first."""
    node = producer(tensor)
    if node is None or not reach or node.op not in (*_BETWEEN, "MatMul"):
        return []
    if node.op == "MatMul":
        return [node]
    data = node.inputs[:1] if node.op in VIEWS else node.inputs
    # A bias that all layers share, such as T5's, may come from a product too.
    alone = (operand for operand in data if len(operand.outputs) <= _MOST_DETOUR and _readers(operand) == [node])
    path = next(filter(None, (_up_to_product(operand, reach - 1) for operand in alone)), [])
    return path and [*path, node]


def _readers(tensor: Tensor) -> list[Node]:
    return [reader for reader in dict.fromkeys(tensor.outputs) if reader.op != "Shape"]


def _down_to_product(softmax: Node) -> list[Node]:
    """The product last."""
    found, products, pending = list[Node](), list[Node](), [softmax.outputs[0]]
    while pending and len(found) <= _LONGEST_STRETCH:
        for reader in _readers(tensor := pending.pop()):
            if reader.op == "MatMul" and reader.inputs[0] is tensor:
                products.append(reader)
            elif reader.op in _BETWEEN and reader not in found:
                found.append(reader)
                pending.append(reader.outputs[0])
    return [*found, *products] if len(products) == 1 and not pending else []


def _worth_taking(model: Model, operand: Tensor, members: set[Node], *, may_scale: bool) -> set[Node]:
    """Back from an operand, as far as the last layer that would copy it."""
    taken: set[Node] = set()
    path: set[Node] = set()
    while (node := producer(operand)) and len(path) < _LONGEST_STRETCH and len(model.group(node)) == 1:
        scales = may_scale and node.op in ("Div", "Mul") and any(map(is_single, node.inputs[node.op == "Div" :]))
        if (
            not (scales or node.op in ("Reshape", "Transpose"))
            or len(_readers(operand)) > 1
            or model.is_output(operand)
        ):
            break
        if _detours(model, node, members | path) is None:
            break
        path.add(node)
        operand = node.inputs[scales and not is_single(node.inputs[1])]
        if scales or (node.op == "Reshape" and (writer := producer(operand)) and writer.op == "Expand"):
            taken = set(path)
    return taken


def _detours(model: Model, node: Node, members: set[Node]) -> set[Node] | None:
    """The layers that lead from the shape of a member's output back into the group. None if any leads elsewhere."""
    found: set[Node] = set()
    pending = [reader for reader in node.outputs[0].outputs if reader.op == "Shape"]
    while pending:
        if (layer := pending.pop()) in members or layer in found:
            continue
        is_light = layer.op in VIEWS | ELEMENTWISE or known_of(model, layer.outputs[0]).sizes is not None
        if not is_light or len(found) == _MOST_DETOUR or any(map(model.is_output, layer.outputs)):
            return None
        found.add(layer)
        pending += [reader for tensor in layer.outputs for reader in tensor.outputs]
    return found


FUSE_ATTENTION = Pass("fuse-attention", "Runs spelled-out attention as one kernel.", Stage.CHAIN, _match)
