"""Makes a plan's signature: finds which axes are one dimension, which are sums, and how each state starts."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from netconv.analysis.signature import dimensions, has_batch, input_error, input_types, usual_size
from netconv.analysis.states import growing_axes, starting_shapes
from netconv.base.errors import NetconvError, UnsupportedError
from netconv.base.limits import MOST_ELEMENTS
from netconv.data.guessing import binds, fitting_guess
from netconv.ir.graph import Model
from netconv.ir.inference import output_type
from netconv.ir.types import Shape, labelled
from netconv.runtime.compiler.compiler import Compiler
from netconv.runtime.plan.signature import MOST_AXES, Dimension, PlannedInput, PlannedOutput, Signature
from netconv.workflows.compiling.ranges import Place, Ranges


def signature_of(
    compiler: Compiler, ranges: Ranges, pairs: Mapping[str, str], given_names: Collection[str], batched: Sequence[Place]
) -> Signature:
    """`given_names` are those that the user has given sizes under, and `batched` are the axes that --batch has set."""
    model = compiler.model
    growing = set(growing_axes(model, pairs).items())
    groups = _groups(model, ranges, given_names, batched, growing)
    sums = _sums(model, groups, {place: sizes for place, sizes in ranges.items() if place not in growing})
    found: dict[str, Dimension] = {}
    for name in sorted(groups, key=lambda name: name in sums):
        places = groups[name]
        sizes = next((ranges[place] for place in places if place in ranges), None)
        if name in sums:
            found[name] = _sum(name, sums[name], list(found.values()), sizes)
            continue
        if not growing.isdisjoint(places):  # a cache starts empty, and takes every length
            limits = (ranges[p] for total in sums if name in sums[total] for p in groups[total] if p in ranges)
            sizes = sizes or next(limits, None)
            sizes = sizes and range(sizes[-1] + 1)
        elif sizes is None and any(axis == 0 and has_batch(model, owner) for owner, axis in places):
            sizes = range(1, 2)
        if sizes is None:
            raise _missing(model, name, places[0], is_growing=not growing.isdisjoint(places))
        found[name] = Dimension(name, sizes[0], sizes[-1], sizes.step if len(sizes) > 1 else 1)
    numbers = {place: ~number for number, name in enumerate(found) for place in groups[name]}
    inputs = []
    for name, dims in _input_dims(model, ranges).items():
        axes = tuple(dim if isinstance(dim, int) else numbers[name, axis] for axis, dim in enumerate(dims))
        inputs.append(PlannedInput(name, input_types(model)[name].dtype, axes))  # type: ignore[arg-type]
    signature = Signature(tuple(found.values()), tuple(inputs), tuple(_outputs(model)))
    _check_largest(signature)
    return _with_first_states(compiler, signature, pairs)


def _input_dims(model: Model, ranges: Ranges) -> dict[str, Sequence[int | str | None]]:
    dims: dict[str, Sequence[int | str | None]] = {}
    for name, kind in input_types(model).items():
        if kind.dtype is None or kind.dtype.kind == "O":
            raise UnsupportedError(f"The input {name!r} is a {kind}, which a plan cannot take. Run the model itself.")
        rank = sum(owner == name for owner, _ in ranges)
        if kind.shape is None and not rank:
            raise input_error(
                model, f"Give the shape of {name!r}, as in --input-shape {shlex.quote(name + '=1,1:64')}."
            )
        dims[name] = [None] * rank if kind.shape is None else kind.shape
        if len(dims[name]) > MOST_AXES:
            raise UnsupportedError(f"The input {name!r} has more than {MOST_AXES} axes, which is the limit for a plan.")
    return dims


def _groups(
    model: Model, ranges: Ranges, given_names: Collection[str], batched: Sequence[Place], growing: Collection[object]
) -> dict[str, list[Place]]:
    """Returns the axes of each dimension. Those of one name are one dimension, unless the name is merely reused."""
    by_label: dict[str, list[Place]] = {}
    batch_label = None
    for name, dims in _input_dims(model, ranges).items():
        for axis, dim in enumerate(dims):
            if isinstance(dim, int):
                continue
            label = dim or f"{name}[{axis}]"
            if (name, axis) in batched:
                label = batch_label = batch_label or label
            by_label.setdefault(label, []).append((name, axis))
    groups: dict[str, list[Place]] = {}
    for label, places in by_label.items():
        own_names = {place: f"{place[0]}[{place[1]}]" for place in places}
        is_repeated = max(Counter(name for name, _ in places).values()) > 1
        has_several_ranges = len({ranges[place] for place in places if place in ranges}) > 1
        caches = [place for place in places if place in growing]
        if is_repeated or has_several_ranges or sum(own in given_names for own in own_names.values()) > 1:
            groups |= {own: [place] for place, own in own_names.items()}
        elif caches and caches != places:  # a cache is empty at first, when nothing else is
            groups |= {label: [place for place in places if place not in caches], own_names[caches[0]]: caches}
        else:
            groups[label] = places
    return groups


def _sums(model: Model, groups: Mapping[str, list[Place]], ranges: Ranges) -> dict[str, Sequence[int | str]]:
    """Returns the terms of each dimension that is a sum of others, as a decoder's mask is."""
    if any(kind.shape is None for kind in input_types(model).values()):
        return {}
    single = {f"{name}[{axis}]": (sizes[0],) for (name, axis), sizes in ranges.items() if len(sizes) == 1 and axis}
    fixed: dict[str, Shape] = {label: size for label, size in single.items() if label in dimensions(model)}
    guess = fitting_guess(model, fixed, None).chosen
    sums = {}
    for name, terms in guess.sums.items():
        if name in groups and all(isinstance(t, int) or (t in groups and t not in guess.sums) for t in terms):
            # The guess may rest on an input's name alone. That must not narrow a range that the user has asked for.
            is_open = "+" in name or ranges.keys().isdisjoint(groups[name])
            if is_open or not binds(model, guess.with_size(name, guess.size(name) + 3)):
                sums[name] = terms
    return sums


def _sum(name: str, terms: Sequence[int | str], earlier: Sequence[Dimension], given: range | None) -> Dimension:
    names = [dimension.name for dimension in earlier]
    numbers = tuple(names.index(term) for term in terms if isinstance(term, str))
    constant = sum(term for term in terms if isinstance(term, int))
    low, high = (constant + sum(earlier[number].sizes[end] for number in numbers) for end in (0, -1))
    sizes = given or range(low, min(high, MOST_ELEMENTS) + 1)
    return Dimension(name, sizes[0], sizes[-1], sizes.step, numbers, constant)


def _missing(model: Model, name: str, place: Place, *, is_growing: bool) -> NetconvError:
    usual = usual_size(len(input_types(model)[place[0]].shape or ()))
    flag = shlex.quote(f"{name}={0 if is_growing else usual // 2}:{usual * (16 if is_growing else 2)}")
    return input_error(model, f"A plan needs the size or the range of {name!r}, as in --input-shape {flag}.")


def _outputs(model: Model) -> list[PlannedOutput]:
    outputs = []
    for tensor in model.graph.outputs:
        kind = output_type(model, tensor)
        if kind.dtype is None or kind.dtype.kind == "O":
            raise UnsupportedError(f"The output {tensor.name!r} is a {kind}, which a plan cannot give. Run the model.")
        dims = None if kind.shape is None else tuple("" if dim is None else dim for dim in labelled(kind.shape))
        outputs.append(PlannedOutput(tensor.name, kind.dtype, dims))
    return outputs


def _check_largest(signature: Signature) -> None:
    for planned in signature.inputs:
        if signature.most_elements(planned) > MOST_ELEMENTS:
            raise NetconvError(f"At its largest, {planned.name!r} has more than {MOST_ELEMENTS:,} elements, the limit.")


def _with_first_states(compiler: Compiler, signature: Signature, pairs: Mapping[str, str]) -> Signature:
    """Finds how each state's first shape follows from the other inputs, by giving their dimensions distinct sizes."""
    sizes: dict[int, int] = {}
    for number, dimension in enumerate(signature.dimensions):
        distinct = (size for size in dimension.sizes if size > 1 and size not in sizes.values())
        sizes[number] = dimension.total(sizes) if dimension.terms else next(distinct, dimension.high)
    constant = {name for name, output in pairs.items() if name == output}
    others = [planned for planned in signature.inputs if planned.name not in pairs or planned.name in constant]
    known = {planned.name: signature.shape_of(planned.axes, sizes) for planned in others}
    followed = {sizes[~axis]: axis for planned in others for axis in planned.axes if axis < 0}
    ranked = {name: output for name, output in pairs.items() if input_types(compiler.model)[name].shape is not None}
    starts = starting_shapes(compiler.model, ranked, known, compiler.tensor_shapes) if ranked else {}
    inputs, limits = [], list(signature.dimensions)
    for planned in signature.inputs:
        if planned.name in starts:
            first = []
            for axis, extent in zip(planned.axes, starts[planned.name], strict=True):
                if axis < 0 and not extent:
                    limits[~axis] = limits[~axis]._replace(low=0, step=1)
                first.append(axis if axis >= 0 or axis in followed.values() else followed.get(extent, extent))
            planned = planned._replace(first_axes=tuple(first))
        inputs.append(planned)
    for number, each in enumerate(limits):  # a sum starts lower if one of its terms now does
        if lowered := sum(signature.dimensions[term].low - limits[term].low for term in each.terms):
            limits[number] = each._replace(low=max(each.low - lowered, 0), step=1)
    return replace(signature, dimensions=tuple(limits), inputs=tuple(inputs))
