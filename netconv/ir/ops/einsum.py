"""Einsum. An axis of extent 1 broadcasts, with or without a letter, which onnx's inference overlooks."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from netconv.ir.ops.elementwise import widened
from netconv.ir.ops.record import Batch, Call, Operator
from netconv.ir.ops.shapes import broadcast_size
from netconv.ir.types import Array, Dimension, Dimensions


def axis_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Labels each axis of each operand, and of the result. Those under an ellipsis count from the right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in Counter(left).items() if n == 1 and label.isalpha()))

    def labels(text: str, hidden: int) -> list[str]:
        before, ellipsis, after = text.partition("...")
        return [*before, *(str(number) for number in range(hidden if ellipsis else 0, 0, -1)), *after]

    terms = left.split(",")
    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(terms, ranks, strict=False)]
    operands, result = list(map(labels, terms, hidden)), labels(right, max(hidden))
    is_known = set(result) <= set().union(*operands) and len(set(result)) == len(result)
    if len(terms) != len(ranks) or list(map(len, operands)) != list(ranks) or not is_known:
        raise ValueError(f"The equation {equation!r} does not fit them")
    return operands, result


def labels_of(call: Call) -> tuple[list[list[str]], list[str]]:
    return axis_labels(call.attrs["equation"], [len(call.dims(p)) for p in range(len(call.inputs))])


def _extents(call: Call) -> dict[str, Dimension]:
    found = defaultdict(list)
    for position, labels in enumerate(labels_of(call)[0]):
        for label, dim in zip(labels, call.dims(position), strict=True):
            found[label].append(dim)
    return {label: broadcast_size(dims) for label, dims in found.items()}


def _shape(call: Call) -> list[Dimensions]:
    return [tuple(map(_extents(call).__getitem__, labels_of(call)[1]))]


def _evaluate(call: Call) -> Array:
    (operands, result), numbers = labels_of(call), list(_extents(call))
    pairs = zip(map(widened, call.values()), ([*map(numbers.index, labels)] for labels in operands), strict=True)
    return np.asarray(
        np.einsum(*(part for pair in pairs for part in pair), [*map(numbers.index, result)], optimize=True)
    )


def _flops(call: Call) -> int:
    """Counts the work of multiplying pairs of operands from left to right, each with the axes that are still needed."""
    (have, *others), result = labels_of(call)
    flops = 0
    extents = {label: extent for label, extent in _extents(call).items() if isinstance(extent, int)}
    for position, other in enumerate(others, 1):
        needed = {*result, *(label for labels in others[position:] for label in labels)}
        shared = [label for label in {*have, *other} if label in needed or (label in have and label in other)]
        flops += 2 * math.prod(extents[label] for label in shared)
        have = [label for label in shared if label in needed]
    return flops


OPERATORS = [Operator("Einsum", shape=_shape, evaluate=_evaluate, flops=_flops, batch=Batch.EINSUM)]
