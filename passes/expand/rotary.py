"""ONNX Runtime's rotary embedding, and the splitting into heads that it shares with attention."""

from collections.abc import Sequence

from netconv.ir.node import Tensor
from netconv.passes.expand.contrib_layer import ContribLayer, Expansion, require

END = 2**63 - 1


def by_heads(layer: ContribLayer, x: Tensor, heads: int, width: int | None = None) -> Tensor:
    """Rearranges [batch, token, head * width] as [batch, head, token, width]."""
    return layer.add("Transpose", layer.add("Reshape", x, [0, 0, heads, width or -1]), perm=[0, 2, 1, 3])


def by_tokens(layer: ContribLayer, x: Tensor, width: int | None = None) -> Tensor:
    """Rearranges [batch, head, token, width] as [batch, token, head * width]."""
    return layer.add("Reshape", layer.add("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width or -1])


def rotated(
    layer: ContribLayer, x: Tensor, width: int, positions: Tensor, caches: Sequence[Tensor], *, is_interleaved: bool
) -> Tensor:
    """Rotates as many channels of x as the caches are for.

    x is [batch, head, token, width], and the positions are [batch, token].
    """
    half = layer.extent(caches[0], 1)
    require(2 * half <= width, "its caches are wider than half a head")
    rotating = x if 2 * half == width else layer.add("Slice", x, [0], [2 * half], [-1])
    angles = [layer.add("Unsqueeze", layer.looked_up(cache, positions), [1]) for cache in caches]
    if is_interleaved:
        rotating = layer.add("Reshape", rotating, [0, 0, 0, half, 2])
        angles = [layer.add("Unsqueeze", angle, [-1]) for angle in angles]
        half = 1
    cos, sin = (layer.add("Concat", angle, angle, axis=-1) for angle in angles)
    first, second = layer.add("Slice", rotating, [0], [half], [-1]), layer.add("Slice", rotating, [half], [END], [-1])
    across = layer.add("Concat", layer.add("Neg", second), first, axis=-1)
    y = layer.add("Add", layer.add("Mul", rotating, cos), layer.add("Mul", across, sin))
    rotated_width = 2 * layer.extent(caches[0], 1)
    y = layer.add("Reshape", y, [0, 0, 0, rotated_width]) if is_interleaved else y
    return (
        y
        if rotated_width == width
        else layer.add("Concat", y, layer.add("Slice", x, [rotated_width], [END], [-1]), axis=-1)
    )


def _rotary_embedding(layer: ContribLayer) -> Sequence[Tensor]:
    layer.only(is_packed_batching=0, scale=1.0)
    x = layer.input(0)
    positions = layer.input(1)
    caches = [layer.input(2), layer.input(3)]
    rotating = 2 * layer.extent(caches[0], 1)
    heads = layer.option("num_heads", 0)
    is_flat = layer.rank(x) == 3
    is_partial = layer.option("rotary_embedding_dim", 0)
    require(is_partial in (0, rotating), "its caches are not for its rotary_embedding_dim")
    width = layer.extent(x, -1) // (heads or 1 if is_flat else 1) if is_partial else rotating
    if layer.rank(positions) < 2:  # it is the position of the first token
        tokens = layer.add("Range", 0, layer.size(x, 1 if is_flat else 2), 1)
        positions = layer.add("Unsqueeze", layer.add("Add", tokens, positions), [0])
    heads = layer.extent(x, -1) // width if is_flat and isinstance((x.shape or ())[-1], int) else -1
    is_interleaved = bool(layer.option("interleaved", 0))
    y = rotated(
        layer,
        by_heads(layer, x, heads, width) if is_flat else x,
        width,
        positions,
        caches,
        is_interleaved=is_interleaved,
    )
    return [layer.rounded(by_tokens(layer, y, max(heads, 0) * width) if is_flat else y)]


EXPANSIONS: dict[str, Expansion] = {"RotaryEmbedding": _rotary_embedding}
