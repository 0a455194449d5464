"""What the shape rules of several categories share."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from netconv.base.limits import MOST_ELEMENTS
from netconv.ir.ops.record import Call
from netconv.ir.sizes.size import identity, varies
from netconv.ir.types import Dimension, Dimensions, factors_of, is_symbol, labelled, product_symbol, static_shape
from netconv.ir.windows import Window

_MOST_FACTORS = 8


def like_input(call: Call) -> list[Dimensions]:
    return [call.dims()]


def broadcast(*shapes: Sequence[Dimension]) -> Dimensions:
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(reversed([broadcast_size(column) for column in columns]))


def broadcast_size(sizes: Iterable[Dimension]) -> Dimension:
    distinct = list({identity(size): size for size in sizes if varies(size) or size != 1}.values())
    if len(distinct) == 1 and varies(distinct[0]):
        return distinct[0]
    stretching = [size for size in distinct if size != 1] if any(map(varies, distinct)) else distinct
    numbers = [size for size in stretching if isinstance(size, int)]
    for other in numbers[1:]:
        if other != numbers[0]:
            raise ValueError(f"The sizes {min(numbers[0], other)} and {max(numbers[0], other)} do not broadcast")
    if numbers or not stretching:
        return min(numbers, key=varies, default=1)
    return common_size(stretching)


def common_size(sizes: Iterable[Dimension]) -> Dimension:
    """Returns a size that is one of these. If it is not known which, it keeps a label that they all share."""
    distinct = list(set(sizes))
    labels = set(labelled(distinct))
    return distinct[0] if len(distinct) == 1 else labels.pop() if len(labels) == 1 else None


def factorized(dims: Sequence[Dimension]) -> tuple[int, Counter[str]] | None:
    """Returns the product of the sizes as a number and symbols, or None if one of them is not known."""
    known = [factors_of(dim) for dim in dims if dim is not None and (isinstance(dim, int) or is_symbol(dim))]
    if len(known) < len(dims):
        return None
    return math.prod(number for number, _ in known), Counter(symbol for _, symbols in known for symbol in symbols)


def product(dims: Sequence[Dimension]) -> Dimension:
    if (numbers := static_shape(dims)) is not None:
        return math.prod(numbers)
    if (factors := factorized(dims)) is None:
        return None
    number, symbols = factors
    # A size that a model squares again and again would have ever longer symbols.
    is_plain = 0 < number <= MOST_ELEMENTS and symbols.total() <= _MOST_FACTORS
    return product_symbol(number, list(symbols.elements())) if is_plain else None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"There is no axis {axis}")
    return axis % rank


def window_over(call: Call, size: Sequence[int], image: Sequence[Dimension]) -> Window:
    """Checks a layer's options, and returns its window. SAME padding holds only for the axes whose size is known."""
    lengths = {"strides": len(image), "dilations": len(image), "pads": 2 * len(image), "output_padding": len(image)}
    if len(size) != len(image) or any(len(call.attrs.get(key) or [0] * n) != n for key, n in lengths.items()):
        raise ValueError(f"Its window or options are not for {len(image)} spatial axes")
    if min([*size, *call.attrs.get("strides", ()), *call.attrs.get("dilations", ())], default=0) < 1:
        raise ValueError("Its window, strides and dilations must be positive")
    return Window.from_attributes(call.attrs, size, [dim if isinstance(dim, int) else 1 for dim in image])


def slid(call: Call, size: Sequence[int]) -> list[Dimension]:
    """Returns the extents of the image that results from sliding a window over the first input."""
    image = call.dims()[2:]
    window = window_over(call, size, image)
    extents: list[Dimension] = []
    for axis, extent in enumerate(image):
        padding = window.pads_before[axis] + window.pads_after[axis]
        if not isinstance(extent, int):
            extents.append(extent if (window.strides[axis], window.span(axis, 1)) == (1, padding + 1) else None)
        elif (count := window.positions(axis, extent, rounds_up=bool(call.attrs.get("ceil_mode")))) > 0 or not extent:
            extents.append(max(count, 0))
        elif call.op.endswith("Pool") and window.span(axis, 1) < extent + padding + window.strides[axis]:
            extents.append(1)  # engines divide towards zero, and so keep one window that overhangs
        else:
            raise ValueError(
                f"Its window of {window.span(axis, 1)} is larger than the padded input, {extent + padding}"
            )
    return extents
