"""Packs weights in the order that a tile reads: constant ones once on the host, and others on the device."""

import math

from netconv.ir.types import FLOAT32
from netconv.kernels.core.formula import Output, literal
from netconv.kernels.core.host_packing import pack_weights
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.view import View
from netconv.kernels.core.winograd import Patches
from netconv.kernels.elementwise.elementwise import elementwise


def packed(weights: View, panel: int, target: Target) -> tuple[View, list[Launch]]:
    """Returns [group, channel, K...] as [group, block, K, panel], and the launches that this takes."""
    if weights.is_constant:
        return pack_weights(weights, panel), []
    groups, channels, *k = weights.shape
    whole, rest = divmod(channels, panel)
    in_order = weights.move(1, -1)
    if target.family == "gpu" and channels == panel and weights.dtype == FLOAT32 and in_order.is_dense:
        return in_order.reshape((groups, 1, math.prod(k), panel)), []
    panels = View.empty((groups, ceil_div(channels, panel), *k, panel))
    by_channel = panels.move(-1, 2)
    copies = []
    if whole:
        copies += [Output(by_channel.slice(1, 0, whole)).of(weights.slice(1, 0, whole * panel).split(1, whole, panel))]
    if rest:
        last = by_channel.at(1, whole)
        copies += [Output(last.slice(1, 0, rest)).of(weights.slice(1, whole * panel, rest))]
        copies += [Output(last.slice(1, rest, panel - rest)).of(literal(0))]
    return panels.reshape((*panels.shape[:2], math.prod(k), panel)), [elementwise(copy, target) for copy in copies]


def winograd_weights(patches: Patches, panel: int, target: Target) -> tuple[View, list[Launch]]:
    """Returns the weights as [group, block, position, input channel, panel], and the launches that this takes."""
    w, groups = patches.problem.w, patches.problem.groups
    if w.is_constant:
        return patches.weights(panel), []
    filters, launches = packed(w.split(0, groups, w.shape[0] // groups), panel, target)
    transformed = View.empty((*filters.shape[:2], patches.positions, w.shape[-1], panel))
    builder = LaunchBuilder("winograd_weights", target)
    panels = groups * filters.shape[1]
    width = w.shape[-1] * panel
    builder.tensor("x", filters.reshape((panels, w.shape[-2] ** 2, width)), ["panel", "tap"])
    builder.tensor("y", transformed.reshape((panels, patches.positions, width)), ["panel", "position"], written=True)
    builder.width(width, is_static=False)
    span = target.share(ceil_div(width, builder.lanes), 64, panels) * builder.lanes
    builder.pass_in(PANELS=panels, SPAN=span)
    matrix = tuple(tuple(literal(factor).code if factor else "" for factor in row) for row in patches.matrix)
    return transformed, [*launches, builder.launch(ceil_div(width, span), panels, matrix=matrix)]
