"""ONNX Runtime's three attention operators, decomposed so that `fuse-attention` takes them again."""

from collections.abc import Sequence

import numpy as np
import onnx

from netconv.ir.graph import constant_value
from netconv.ir.node import Tensor
from netconv.passes.expand.contrib_layer import ContribLayer, Expansion, is_narrow, require
from netconv.passes.expand.rotary import END, by_heads, by_tokens, rotated

_LONG = onnx.TensorProto.INT64


def _attend(
    layer: ContribLayer,
    operands: Sequence[Tensor],
    width: int,
    added: Sequence[Tensor | None],
    allowed: Tensor | None,
    cap: float = 0.0,
) -> Tensor:
    """Adds the two products and the softmax. The operands are [batch, head, token, width]."""
    (q, k, v), like = operands, layer.input(0)
    scores = layer.add("MatMul", q, layer.add("Transpose", k, perm=[0, 1, 3, 2]))
    scores = layer.add("Mul", scores, layer.number((layer.option("scale", 0.0) or width**-0.5) / (cap or 1), like))
    if cap:
        scores = layer.add("Mul", layer.add("Tanh", scores), layer.number(cap, like))
    scores = layer.plus(scores, *added)
    if allowed:
        scores = layer.add("Where", allowed, scores, layer.number(-np.inf, like))
    return layer.add("MatMul", layer.add("Softmax", scores, axis=-1), v)


def _padding(layer: ContribLayer, mask: Tensor | None, keys: Tensor) -> Tensor | None:
    """Returns what a padding mask adds to the scores.

    A mask that is a vector has each item's length and, if it is twice as long, where each starts.
    """
    fill = layer.option("mask_filter_value", -10000.0)
    like = layer.input(0)
    if mask is None:
        return None
    require(layer.rank(mask) in (1, 2, 3), f"its mask has {layer.rank(mask)} axes")
    width = (mask.shape or ())[-1]
    if layer.rank(mask) == 2 and width == 1:  # one column stands for no mask, whatever it holds
        return None
    if layer.rank(mask) == 1:
        batch = layer.size(like, 0)
        columns = layer.add("Range", 0, layer.size(keys, 2), 1)
        items = layer.add("Range", 0, batch, 1)
        bounds = layer.add("Concat", layer.add("Cast", mask, to=_LONG), layer.add("Mul", items, 0), axis=0)
        items = layer.add("Unsqueeze", items, [1])
        length = layer.size(mask, 0)
        gap = layer.add("Where", layer.add("Equal", length, layer.add("Add", batch, batch)), batch, length)
        ends, starts = (layer.add("Gather", bounds, at) for at in (items, layer.add("Add", items, gap)))
        is_kept = layer.add("And", layer.add("Less", columns, ends), layer.add("GreaterOrEqual", columns, starts))
    else:
        is_kept = layer.add("Greater", mask, layer.number(0, mask))
        if layer.rank(mask) == 2 and not isinstance(width, int):
            is_kept = layer.add("Or", is_kept, layer.add("Equal", layer.size(mask, 1), 1))
    added = layer.add("Where", is_kept, layer.number(0, like), layer.number(fill, like))
    return layer.add("Unsqueeze", added, [1] if layer.rank(mask) == 3 else [1, 2])


def _causal(layer: ContribLayer, keys: Tensor, past: Tensor | None) -> Tensor | None:
    if not layer.option("unidirectional", 0):
        return None
    tokens = layer.size(layer.input(0), 1)
    count = layer.size(keys, 2)
    rows = layer.add("Unsqueeze", layer.add("Range", 0, tokens, 1), [1])
    is_last = layer.add("Equal", rows, layer.add("Sub", tokens, 1))  # it sees all keys, however many there are
    reach = layer.add("Where", is_last, count, layer.plus(rows, past and layer.size(past, 2)))
    return layer.add("LessOrEqual", layer.add("Range", 0, count, 1), reach)


def _appended(layer: ContribLayer, past: Tensor | None, new: Tensor) -> Tensor:
    return layer.add("Concat", past, new, axis=2) if past else new


def _thirds(layer: ContribLayer, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    return layer.add_several(3, "Split", x, list(widths), axis=-1)


def _attention(layer: ContribLayer) -> Sequence[Tensor | None]:
    layer.only(do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0)
    weights = layer.input(1)
    heads = layer.option("num_heads")
    past = layer.optional(4)
    widths = layer.option("qkv_hidden_sizes", [layer.extent(weights, 1) // 3] * 3)
    projected = layer.plus(layer.add("MatMul", layer.input(0), weights), layer.optional(2))
    parts = zip(_thirds(layer, projected, widths), widths, strict=True)
    q, k, v = (by_heads(layer, part, heads, width // heads) for part, width in parts)
    past_key, past_value = (past and layer.add("Gather", past, index) for index in (0, 1))
    k, v = _appended(layer, past_key, k), _appended(layer, past_value, v)
    added = _padding(layer, layer.optional(3), k), layer.optional(5)
    y = by_tokens(layer, _attend(layer, (q, k, v), widths[0] // heads, added, _causal(layer, k, past_key)), widths[2])
    if not layer.wants(1):
        return [layer.rounded(y)]
    present = layer.add("Concat", *(layer.add("Unsqueeze", t, [0]) for t in (k, v)), axis=0)
    return [layer.rounded(y), layer.rounded(present)]


def _multi_head(layer: ContribLayer) -> Sequence[Tensor | None]:
    query = layer.input(0)
    heads = layer.option("num_heads")
    bias = layer.optional(3)
    require(layer.rank(query) == 3 and layer.rank(layer.input(1)) in (3, 4), "its operands are packed")
    hidden = layer.extent(query, -1)
    operands = []
    for position, given in enumerate((query, layer.input(1), layer.input(2))):
        if layer.rank(given) == 3:  # keys and values that come by heads have their bias already
            own = bias and layer.add(
                "Slice", bias, [position * hidden], [END if position == 2 else (position + 1) * hidden]
            )
            is_zero = (values := constant_value(bias)) is not None and not values.any()
            given = by_heads(
                layer, layer.plus(given, None if is_zero else own), heads, layer.extent(given, -1) // heads
            )
        operands.append(given)
    past = layer.optional(6)
    require(not past or layer.rank(layer.input(1)) == 3, "it has a past, and keys that come by heads")
    k, v = _appended(layer, past, operands[1]), _appended(layer, layer.optional(7), operands[2])
    added = _padding(layer, layer.optional(4), k), layer.optional(5)
    y = _attend(layer, (operands[0], k, v), hidden // heads, added, _causal(layer, k, past))
    value = layer.input(2)
    y = by_tokens(layer, y, layer.extent(value, -1) * (heads if layer.rank(value) == 4 else 1))
    if not is_narrow(query):
        return [y, k, v]
    presents = (_narrow_present(layer, layer.optional(5 + p), operands[p]) if layer.wants(p) else None for p in (1, 2))
    return [layer.rounded(y), *presents]


def _narrow_present(layer: ContribLayer, past: Tensor | None, new: Tensor) -> Tensor:
    """Returns the new cache of 16-bit floats. Its Concat reads the past as it is, which lets a state grow in place."""
    return layer.add_alone("Concat", past, layer.rounded(new), axis=2) if past else layer.rounded(new)


def _group_query(layer: ContribLayer) -> Sequence[Tensor | None]:
    """Decomposes GroupQueryAttention.

    An item's cache may be filled only in part, and its new tokens follow its own last one. A layer that shares
    another's cache has no new keys: those of its tokens are in the cache already.
    """
    layer.only(causal=1, qk_output=0, sliding_window_cache=0, k_quant_type="NONE", v_quant_type="NONE")
    require(layer.option("smooth_softmax", 0) <= 0, "its softmax is smooth")
    heads = layer.option("num_heads")
    groups = layer.option("kv_num_heads")
    query = layer.input(0)
    is_packed = layer.optional(1) is None
    width = layer.extent(query, -1) // (heads + 2 * groups if is_packed else heads)
    widths = [count * width for count in (heads, groups, groups)]
    parts = _thirds(layer, query, widths) if is_packed else (query, layer.input(1), layer.input(2))
    q, k, v = (by_heads(layer, part, own // width, width) for part, own in zip(parts, widths, strict=True))
    tokens = layer.size(query, 1)
    total = layer.add("Reshape", layer.add("Cast", layer.input(6), to=_LONG), [])
    ends = layer.add("Add", layer.add("Reshape", layer.add("Cast", layer.input(5), to=_LONG), [-1, 1]), 1)
    starts = layer.add("Mul", layer.add("Sub", ends, tokens), layer.add("Min", layer.add("Sub", total, tokens), 1))
    fresh = tokens if is_packed else layer.size(layer.input(1), 1)
    positions = layer.add("Add", starts, layer.add("Range", 0, tokens, 1))
    caches = [layer.optional(7), layer.optional(8)]
    given = layer.optional(9)
    is_interleaved = bool(layer.option("rotary_interleaved", 0))
    if layer.option("do_rotary", 0):
        require(not given, "it has position_ids of its own")
        of_keys = (
            positions if is_packed else layer.add("Slice", positions, [0], layer.add("Unsqueeze", fresh, [0]), [1])
        )
        q, k = (
            rotated(layer, x, width, at, [*filter(None, caches)], is_interleaved=is_interleaved)
            for x, at in ((q, positions), (k, of_keys))
        )
    past = layer.optional(3)
    count = layer.add("Max", total, layer.size(past, 2)) if past else total
    columns = layer.add("Range", 0, count, 1)
    if past:
        kept = layer.add("Where", layer.add("Equal", fresh, 0), ends, starts)
        k, v = (
            _cached(layer, old, new, columns, kept, fresh, [groups, width])
            for old, new in ((past, k), (layer.input(4), v))
        )
    if (bias := layer.optional(10)) and past:  # it has no columns for the cache's spare capacity
        spare = layer.add("Mul", layer.add("Sub", count, total), [0, 0, 0, 0, 0, 0, 0, 1])
        bias = layer.add("Pad", bias, spare)
    allowed, sees_any = _visible(layer, columns, positions, ends)
    repeated = [_for_each_member(layer, x, heads, groups, width) for x in (k, v)]
    y = _attend(layer, (q, *repeated), width, [bias], allowed, layer.option("softcap", 0.0))
    if sees_any:
        y = layer.add("Where", sees_any, y, layer.number(0, query))
    return [layer.rounded(result) for result in (by_tokens(layer, y, widths[0]), k, v)]


def _visible(layer: ContribLayer, columns: Tensor, positions: Tensor, ends: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns which keys each query sees and, with a window, whether it sees any. No query sees a prompt's padding."""
    rows = layer.add("Unsqueeze", positions, [1, 3])
    last = layer.add("Min", rows, layer.add("Unsqueeze", layer.add("Sub", ends, 1), [1, 3]))
    allowed = layer.add("LessOrEqual", columns, last)
    if (window := layer.option("local_window_size", -1)) < 0:
        return allowed, None
    # In the padding, ONNX Runtime's window stops at the last token. That of its kernel for plain float32 slides on.
    stops = is_narrow(layer.input(0)) or layer.option("softcap", 0.0)
    before = layer.add("Sub", last if stops else rows, window)
    return layer.add("And", allowed, layer.add("Greater", columns, before)), layer.add("Greater", last, before)


def _cached(
    layer: ContribLayer, past: Tensor, new: Tensor, columns: Tensor, starts: Tensor, tokens: Tensor, sizes: list[int]
) -> Tensor:
    """Returns the new cache: each item's past up to its start, then the new tokens, then zeros."""
    held = layer.size(past, 2)
    among_new = layer.add("Add", layer.add("Min", layer.add("Sub", columns, starts), tokens), held)
    sources = layer.add("Unsqueeze", layer.add("Where", layer.add("Less", columns, starts), columns, among_new), [1, 3])
    whole = layer.add("Concat", past, layer.add("Pad", new, [0, 0, 0, 0, 0, 0, 1, 0]), axis=2)
    return layer.add("GatherElements", whole, layer.add("Expand", sources, [1, sizes[0], 1, sizes[1]]), axis=2)


def _for_each_member(layer: ContribLayer, x: Tensor, heads: int, groups: int, width: int) -> Tensor:
    if heads == groups:
        return x
    repeated = layer.add("Expand", layer.add("Unsqueeze", x, [2]), [1, 1, heads // groups, 1, 1])
    return layer.add("Reshape", repeated, [0, heads, -1, width])


EXPANSIONS: dict[str, Expansion] = {
    "Attention": _attention,
    "GroupQueryAttention": _group_query,
    "MultiHeadAttention": _multi_head,
}
