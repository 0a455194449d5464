"""The steps into which operators are decomposed if their size depends on data. No file holds these steps."""

import math

from netconv.ir.ops.record import Call, Kind, Operator
from netconv.ir.ops.shapes import axis_of
from netconv.ir.types import INT32, INT64, Shape

POSITIONS = "NonZero/positions"  # x -> the flat positions of all but zeros, padded to the size of x; their count
LEADING = "Slice/leading"  # a vector and a count -> so many of its entries
COORDINATES = "NonZero/coordinates"  # flat positions and a shape -> a row of indices for each axis
SUPPRESS = "NonMaxSuppression/kept"  # its inputs -> for each image and class, 1 + each kept box, and then zeros
SELECTED = "NonMaxSuppression/rows"  # flat positions in those, and those -> rows of image, class and box
DISTINCT = "Unique/groups"  # x -> each group's first slice; each slice's group; each group's size; their count


def _kept_shape(call: Call) -> list[Shape]:
    boxes, scores = call.shape(0), call.shape(1)
    if len(scores) != 3 or boxes != (scores[0], scores[2], 4):
        raise ValueError("It needs boxes of [batch, box, 4] and scores of [batch, class, box]")
    (most,) = call.integers(2) or [0]
    return [(*scores[:2], min(max(most, 0), scores[2]))]


def _groups_shape(call: Call) -> list[Shape]:
    return [(call.shape()[axis_of(call.attrs["axis"], len(call.shape()))],)] * 3 + [()]


OPERATORS = [
    Operator(POSITIONS, shape=lambda call: [(math.prod(call.shape()),), ()], result_type=INT64),
    Operator(LEADING, Kind.VIEW, (1,), lambda call: [call.integers(1)], result_type=INT64),
    Operator(COORDINATES, structural=(1,), shape=lambda call: [call.shape(1) + call.shape()], result_type=INT64),
    Operator(SUPPRESS, structural=(2,), shape=_kept_shape, result_type=INT32),
    Operator(SELECTED, shape=lambda call: [(*call.shape(), 3)], result_type=INT64),
    Operator(DISTINCT, shape=_groups_shape, result_type=INT64),
]
