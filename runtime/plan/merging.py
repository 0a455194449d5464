"""Joins the specializations that several sessions have compiled for one plan."""

from dataclasses import replace
from functools import cache

import numpy as np
import xxhash

from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan.serialization import to_bytes
from netconv.runtime.plan.specialization import PackedConstant, Specialization


def merged(old: Plan, new: Plan, most: int) -> Plan:
    """Returns `old` itself if `new` adds nothing to it.

    Each segment keeps its `most` latest specializations. The old ones come first, so their sizes keep their results.
    """
    if _skeleton(old) != _skeleton(new):
        return new
    segments, has_grown = [], False
    for before, now in zip(old.segments, new.segments, strict=True):
        known = {each.size_program for each in before.specializations}
        added = [each for each in now.specializations if each.size_program not in known]
        has_grown |= bool(added)
        segments.append(now._replace(specializations=(*before.specializations, *added)[-most:]))
    return _sharing_constants(replace(new, segments=tuple(segments))) if has_grown else old


def _skeleton(plan: Plan) -> bytes:
    segments = tuple(segment._replace(specializations=()) for segment in plan.segments)
    return to_bytes(replace(plan, segments=segments, constants={}))


def _sharing_constants(plan: Plan) -> Plan:
    """Each session has packed the weights for itself. This keeps one of those that are equal."""
    by_contents: dict[object, PackedConstant] = {}

    @cache
    def shared(constant: PackedConstant) -> PackedConstant:
        array = np.ascontiguousarray(constant.array)
        digest = xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
        return by_contents.setdefault((array.dtype, constant.array.shape, digest), constant)

    def sharing(specialization: Specialization) -> Specialization:
        buffers = (b._replace(constant=shared(b.constant)) if b.constant else b for b in specialization.buffers)
        return replace(specialization, buffers=tuple(buffers))

    segments = (each._replace(specializations=tuple(map(sharing, each.specializations))) for each in plan.segments)
    return replace(plan, segments=tuple(segments))
