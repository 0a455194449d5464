"""Runs softmax(Q K' * scale + mask) V as one kernel, which never stores the matrix of scores.

Any elementwise layers may stand before and after the softmax, so masks may be added or chosen by Where. The group
also takes a factor on the queries or the keys, and the Reshape that repeats keys and values for grouped heads.
"""

from netconv.ir.graph import Model, producer
from netconv.ir.inference import known_of
from netconv.ir.node import Node, Tensor
from netconv.ir.ops.table import ELEMENTWISE, VIEWS
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fuse.joining import fuse_pattern, is_single

_BETWEEN = (ELEMENTWISE - {"BatchNormalization"}) | {"Identity", "Reshape"}
_LONGEST_PATH = 12
_LONGEST_DETOUR = 24


def _match(model: Model, node: Node) -> Match:
    rank = len(node.inputs[0].shape or ()) if node.op == "Softmax" else 0
    if node.op != "Softmax" or node.attrs.get("axis", -1) not in (-1, rank - 1):
        return None
    scoring, weighting = _up_to_product(node.inputs[0], _LONGEST_PATH), _down_to_product(node)
    if not scoring or not weighting:
        return None
    members = {*scoring, node, *weighting}
    for operand in scoring[0].inputs:
        members |= _worth_taking(model, operand, members, may_scale=True)
    members |= _worth_taking(model, weighting[-1].inputs[1], members, may_scale=False)
    members |= {layer for member in members - {weighting[-1]} for layer in _detours(model, member, members) or ()}
    return fuse_pattern(model, "attention", members, weighting[-1])


def _up_to_product(tensor: Tensor, reach: int) -> list[Node]:
    """Lists the layers from the product of queries and keys down to the tensor, or none if there is no such path."""
    node = producer(tensor)
    if node is None or not reach or node.op not in (*_BETWEEN, "MatMul"):
        return []
    if node.op == "MatMul":
        return [node]
    data = node.inputs[:1] if node.op in VIEWS else node.inputs
    # A bias that all layers share, such as T5's, may come from a product too.
    alone = (operand for operand in data if len(operand.outputs) <= _LONGEST_DETOUR and _readers(operand) == [node])
    path = next(filter(None, (_up_to_product(operand, reach - 1) for operand in alone)), [])
    return [*path, node] if path else []


def _readers(tensor: Tensor) -> list[Node]:
    return [reader for reader in dict.fromkeys(tensor.outputs) if reader.op != "Shape"]


def _down_to_product(softmax: Node) -> list[Node]:
    """Lists the layers after the softmax, with the product with the values last, or none if there is no such path."""
    found: list[Node] = []
    products: list[Node] = []
    pending = [softmax.outputs[0]]
    while pending and len(found) <= _LONGEST_PATH:
        for reader in _readers(tensor := pending.pop()):
            if reader.op == "MatMul" and reader.inputs[0] is tensor:
                products.append(reader)
            elif reader.op in _BETWEEN and reader not in found:
                found.append(reader)
                pending.append(reader.outputs[0])
    return [*found, *products] if len(products) == 1 and not pending else []


def _worth_taking(model: Model, operand: Tensor, members: set[Node], *, may_scale: bool) -> set[Node]:
    """Walks back from a product's operand, and collects the layers as far as the last one that would copy it."""
    taken: set[Node] = set()
    path: set[Node] = set()
    while (node := producer(operand)) and len(path) < _LONGEST_PATH and len(model.group(node)) == 1:
        factors = node.inputs[1:] if node.op == "Div" else node.inputs
        scales = may_scale and node.op in ("Div", "Mul") and any(map(is_single, factors))
        if (
            not (scales or node.op in ("Reshape", "Transpose"))
            or len(_readers(operand)) > 1
            or model.is_output(operand)
        ):
            break
        if _detours(model, node, members | path) is None:
            break
        path.add(node)
        operand = node.inputs[1] if scales and not is_single(node.inputs[1]) else node.inputs[0]
        if scales or (node.op == "Reshape" and (writer := producer(operand)) and writer.op == "Expand"):
            taken = set(path)
    return taken


def _detours(model: Model, node: Node, members: set[Node]) -> set[Node] | None:
    """Finds the layers that lead from a member's shape back into the group. It returns None if one leads elsewhere."""
    found: set[Node] = set()
    pending = [reader for reader in node.outputs[0].outputs if reader.op == "Shape"]
    while pending:
        if (layer := pending.pop()) in members or layer in found:
            continue
        is_light = layer.op in VIEWS | ELEMENTWISE or known_of(model, layer.outputs[0]).sizes is not None
        if not is_light or len(found) == _LONGEST_DETOUR or any(map(model.is_output, layer.outputs)):
            return None
        found.add(layer)
        pending += [reader for tensor in layer.outputs for reader in tensor.outputs]
    return found


FUSE_ATTENTION = Pass("fuse-attention", "Runs decomposed attention as one kernel.", Stage.PATTERN, _match)
