"""The few kinds of work that kernels do. Every operator is lowered to these."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from netconv.ir.sizes.size import found_equal
from netconv.ir.types import FLOAT32, DType
from netconv.ir.windows import Window
from netconv.kernels.core.formula import Output
from netconv.kernels.core.view import Storage, View, merge_axes

SPATIAL_RANK = 3


@dataclass(frozen=True, eq=False)
class Loop:
    """Consecutive problems that run repeatedly, so that the number of problems does not depend on a size."""

    iterations: int
    advances: dict[Storage, int] = field(default_factory=dict)  # elements that a view moves on in each iteration

    def each(self, view: View) -> View:
        """Returns a view that stands for index i of the given view's first axis in iteration i."""
        self.advances[view.storage] = view.strides[0]
        return view.at(0, 0)


@dataclass(frozen=True)
class Problem:
    output: Output
    loop: Loop | None = field(default=None, kw_only=True)

    @property
    def iterations(self) -> int:
        return self.loop.iterations if self.loop else 1

    def views(self) -> Iterator[View]:
        """Yields every view that the problem reads or writes."""
        for value in vars(self).values():
            if isinstance(value, Problem):
                yield from value.views()
            elif isinstance(value, View | Output):
                yield from [value] if isinstance(value, View) else value.views

    @property
    def flops(self) -> int:
        """The multiplications and additions of convolutions and matrix products, by their definitions."""
        return 0

    @property
    def bytes_moved(self) -> int:
        """The memory traffic if each operand were read once, and the output written once."""
        return sum(view.distinct().size * view.dtype.itemsize for view in self.stored_views())

    def stored_views(self) -> set[View]:
        return {view for view in self.views() if not view.storage.is_counter}


@dataclass(frozen=True)
class Elementwise(Problem):
    """A problem whose only work is the output's expression. A copy is the simplest case."""


def as_volume(view: View) -> View:
    """Views [batch, channel, spatial...] as [batch, depth, height, width, channel]."""
    return view.move(1, -1).unsqueeze(1, SPATIAL_RANK + 2 - view.rank)


@dataclass(frozen=True)
class Conv(Problem):
    """A convolution.

    x and the output are [batch, depth, height, width, channel], and w is [output channel, taps..., channel].
    """

    x: View
    w: View
    window: Window
    groups: int

    @property
    def pixels(self) -> int:
        return math.prod(self.output.shape[:-1])

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.w.size


@dataclass(frozen=True)
class MatMul(Problem):
    """A product of [outer, inner, M, K] with [outer, inner, K, N], where outer and inner are batch axes."""

    a: View
    b: View
    density: float = field(default=1, kw_only=True)  # a guess at the share of a that is not zero

    @property
    def flops(self) -> int:
        return 2 * self.output.view.size * self.a.shape[-1]

    @property
    def shares_b(self) -> bool:
        """Whether one b serves the whole batch."""
        return all(found_equal(self.b.strides[axis], 0) or found_equal(self.b.shape[axis], 1) for axis in (0, 1))

    @property
    def has_weights(self) -> bool:
        return self.b.is_constant and all(self.b.shape[axis] == 1 or self.b.strides[axis] == 0 for axis in (0, 1))

    @classmethod
    def batched(cls, output: Output, a: View, b: View, **rest: Any) -> list[Self]:
        """Makes the problems for any number of batch axes. It joins those along which b does not vary to M."""
        *rows, columns = output.shape
        k = a.shape[-1]
        b_by_row = b.unsqueeze(b.rank - 2).broadcast((*rows, k, columns))
        views = merge_axes([a.broadcast((*rows, k)), b_by_row, *output.views], 0, len(rows))
        if views[1].strides[-3] != 0:  # M was 1, and a batch axis has taken its place
            views = [view.unsqueeze(views[0].rank - 1) for view in views]
        views = [view.unsqueeze(0, max(0, 4 - views[0].rank)) for view in views]
        problems = []
        for index in itertools.product(*map(range, views[0].shape[:-4])):
            part = views
            for position in index:
                part = [view.at(0, position) for view in part]
            problems.append(cls(output.with_views(part[2:]), part[0], part[1].at(2, 0), **rest))
        return problems


@dataclass(frozen=True)
class IntegerConv(Conv):
    """A convolution that sums (x - zero) * w exactly.

    x holds 8-bit values, perhaps stored as shorts. w is constant, and its values have up to 9 bits.
    """

    zero: View
    largest_sum: int  # a bound on the sums of x * w, for any x


@dataclass(frozen=True)
class IntegerMatMul(MatMul):
    """A product with the operands of an IntegerConv. One b serves the whole batch."""

    zero: View


@dataclass(frozen=True)
class ScaledMatMul(MatMul):
    """A product whose b is one constant matrix of 4-bit or 8-bit weights, which stand for (b - zeros) * scales.

    `scales` and `zeros` are [part of K, N], and each part has `part` rows of b.
    """

    scales: View
    zeros: View
    part: int

    @property
    def bits(self) -> int:
        return 8 if self.b.dtype.name.endswith("8") else 4

    @property
    def bytes_moved(self) -> int:
        return super().bytes_moved - self.b.distinct().size * (8 - self.bits) // 8


@dataclass(frozen=True)
class QuantizationRange(Problem):
    """Finds the scale and the zero point that map the range of the vector x, and 0, to unsigned bytes.

    The output is the scale, and the zero point is written to `zero`.
    """

    x: View
    zero: View


@dataclass(frozen=True)
class Attention(Problem):
    """Attention: two products with a softmax between them.

    q and the output are [head axes..., member, query, channel], and k and v are [head axes..., key, channel].

    The members of a group share their keys and values. `scores` turns each product of a query and a key into what
    the softmax takes, and `weights` turns its result into what multiplies a value. Neither is stored.
    """

    q: View
    k: View
    v: View
    scores: Output
    weights: Output

    @property
    def rows(self) -> int:
        return math.prod(self.q.shape[-3:-1])

    @property
    def flops(self) -> int:
        return 2 * self.k.shape[-2] * (self.q.size + self.output.view.size)

    def stored_views(self) -> set[View]:
        return set(self.views()) - {self.scores.view, self.weights.view}


@dataclass(frozen=True)
class Pool(Problem):
    """A pool, with a Conv's axes. An average divides by the taps inside the image, or inside its padding too."""

    x: View
    window: Window
    kind: Literal["max", "average", "average_with_padding", "sum", "max_position", "max_tap"]
    position_strides: tuple[int, ...] = ()  # how "max_position" numbers depth, height and width


@dataclass(frozen=True)
class PoolGradient(Problem):
    """The gradient of a pool's input, with a Conv's axes. `taps` is the result of a "max_tap" pool."""

    dy: View
    window: Window
    kind: str
    taps: View | None = None


@dataclass(frozen=True)
class WeightGradient(Problem):
    """The gradient of a convolution's weights, as [taps..., channel, output channel].

    x is the convolution's input, and dy is the gradient of its output.
    """

    x: View
    dy: View
    window: Window
    groups: int

    @property
    def pixels(self) -> int:
        return math.prod(self.dy.shape[:-1])

    @property
    def forward(self) -> Conv:
        """The convolution itself, with views that only give its shapes."""
        return Conv(Output(self.dy), self.x, self.output.view.move(-1, 0), self.window, self.groups)

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.output.view.size


@dataclass(frozen=True)
class ChannelSums(Problem):
    """Each channel's sums of a and of a * b. Both are [row, channel], and have their centers subtracted first."""

    a: View
    a_center: View
    b: View
    b_center: View


@dataclass(frozen=True)
class RoiAlign(Problem):
    """Pools regions of images. x is [image, height, width, channel], and the output [region, height, width, channel].

    Each of the `regions` is left, top, right and bottom, in one of the `images`. If `samples` is 0, a bin takes one
    sample for each pixel along its side. If `is_rounded`, it takes whole pixels, as MaxRoiPool does.
    """

    x: View
    regions: View
    images: View
    scale: float
    samples: int
    is_centred: bool
    is_max: bool
    is_rounded: bool = False


@dataclass(frozen=True)
class Reduce(Problem):
    """A reduction. x has the output's axes, followed by those that are reduced."""

    x: View
    kind: Literal["sum", "product", "max", "min"]
    in_floats: bool = False  # x holds quantized values, which are read as floats

    @property
    def dtype(self) -> DType:
        """The type of the values that are combined."""
        return FLOAT32 if self.in_floats else self.x.dtype


@dataclass(frozen=True)
class Normalize(Problem):
    """Normalizes x along its last axis. "mean_square" gives each element its row's, for the output to apply."""

    x: View
    kind: Literal["softmax", "log_softmax", "layer", "rms", "mean_square"]
    epsilon: float = 0.0


@dataclass(frozen=True)
class Scan(Problem):
    """A running sum or product along the last axis. An exclusive one leaves out each element itself."""

    x: View
    kind: Literal["sum", "product"]
    exclusive: bool


@dataclass(frozen=True)
class TopK(Problem):
    """Finds the positions of the largest or smallest elements along x's last axis, in order.

    The first of equal elements wins. With a `floor`, only elements above it count, and -1 stands for those that are
    missing. The output is dense.
    """

    x: View
    largest: bool
    floor: View | None = None


@dataclass(frozen=True)
class Compact(Problem):
    """Lists where the vector x is not zero, at the start of `positions`. The output is their count."""

    x: View
    positions: View


@dataclass(frozen=True)
class Suppress(Problem):
    """Takes each class's boxes in `order`, up to a -1, and keeps those that overlap no kept one by more than `limit`.

    `boxes` is [image, box, 4], as two corners or as a centre and a size. `order` is [image, class, box]. The output
    is [image, class, most], with 1 + each kept box, and then zeros.
    """

    boxes: View
    order: View
    limit: View
    is_centred: bool


@dataclass(frozen=True)
class Scatter(Problem):
    """Combines each update with the element that lies its offset past the output's. All three have one shape.

    Updates along the last `colliding_axes` may hit one element. A negative offset is skipped.
    """

    updates: View
    offsets: View
    colliding_axes: int
    combine: str  # OpenCL C, in which {0} is the old value and {1} the update
