"""Views, copies, lookups and Resize. Where a layer picks positions along an axis, its gradient is added back there."""

from collections.abc import Callable, Iterable

import numpy as np

from netconv.workflows.training.rules.layer import ForwardLayer, Rule
from netconv.workflows.training.tape import NoGradientError, TapeValue


def _zeros(shape: TapeValue) -> TapeValue:
    return shape.then("ConstantOfShape")


def _positions(x: TapeValue, axis: int) -> TapeValue:
    return x.tape.add("Range", 0, x.extent(axis).then("Squeeze"), 1)


def _with_extent(x: TapeValue, axis: int, extent: TapeValue) -> TapeValue:
    return x.then("Shape", end=axis).then("Concat", extent, x.then("Shape", start=axis + 1), axis=0)


def _added_back(dy: TapeValue, x: TapeValue, axis: int, positions: TapeValue) -> TapeValue:
    """Scatters dy into x's extent along the axis, adding its entry i at `positions[i]`."""
    others = [other for other in range(x.rank) if other != axis]
    places = (positions.then("Unsqueeze", others) if others else positions).then("Expand", dy.shape())
    return _zeros(_with_extent(dy, axis, x.extent(axis))).then(
        "ScatterElements", places, dy, axis=axis, reduction="add"
    )


def _picking(layer: ForwardLayer, axes: Iterable[int], pick: Callable[[TapeValue, int], TapeValue]) -> list[TapeValue]:
    """The gradient of a layer that picks positions along some axes.

    `pick(positions, n)` does to a vector of positions what the layer does along the nth of the `axes`.
    """
    x, dx = layer.x, layer.dy
    for number, axis in enumerate(axis % x.rank for axis in axes):
        dx = _added_back(dx, x, axis, pick(_positions(x, axis), number))
    return [dx]


def _entry(vector: TapeValue | None, *numbers: int) -> TapeValue | None:
    return vector and vector.then("Gather", list(numbers))


def _slice(layer: ForwardLayer) -> list[TapeValue]:
    starts, ends, given, steps = map(layer.optional, range(1, 5))
    assert starts is not None
    if not given and not isinstance(starts.dims[0], int):
        raise NoGradientError("the number of its axes is not known")
    axes = given.numbers if given else range(int(starts.dims[0] or 0))
    return _picking(
        layer, axes, lambda at, n: at.then("Slice", _entry(starts, n), _entry(ends, n), [0], _entry(steps, n))
    )


def _pad(layer: ForwardLayer) -> list[TapeValue]:
    pads = layer.inputs[1]
    given = layer.optional(3)
    mode = layer.attrs["mode"]
    if mode == "constant":
        return [layer.dy.then("Pad", -pads, None, given)]
    axes = given.numbers if given else range(layer.x.rank)
    padded = [n for n in range(len(axes)) if pads.numbers[n] or pads.numbers[n + len(axes)]]
    amounts = [_entry(pads, n, n + len(axes)) for n in padded]
    return _picking(layer, [axes[n] for n in padded], lambda at, n: at.then("Pad", amounts[n], mode=mode))


def _tile(layer: ForwardLayer) -> list[TapeValue]:
    return _picking(layer, range(layer.x.rank), lambda at, n: at.then("Tile", _entry(layer.inputs[1], n)))


def _gather(layer: ForwardLayer) -> list[TapeValue]:
    x, indices = layer.inputs
    axis = layer.attrs["axis"] % x.rank
    dy = layer.dy.then("Reshape", _with_extent(x, axis, indices.then("Size").then("Unsqueeze", [0])), allowzero=1)
    return [_added_back(dy, x, axis, indices.then("Reshape", [-1]))]


def _gather_elements(layer: ForwardLayer) -> list[TapeValue]:
    x, indices = layer.inputs
    return [_zeros(x.shape()).then("ScatterElements", indices, layer.dy, axis=layer.attrs["axis"], reduction="add")]


def _gather_tuples(layer: ForwardLayer) -> list[TapeValue]:
    if layer.attrs["batch_dims"]:
        raise NoGradientError("it has batch_dims")
    return [_zeros(layer.x.shape()).then("ScatterND", layer.inputs[1], layer.dy, reduction="add")]


def _concat(layer: ForwardLayer) -> list[TapeValue]:
    axis = layer.attrs["axis"]
    extents = layer.tape.add("Concat", *(x.extent(axis) for x in layer.inputs), axis=0)
    return layer.tape.add_several(len(layer.inputs), "Split", layer.dy, extents, axis=axis)


def _split(layer: ForwardLayer) -> list[TapeValue]:
    parts = (layer.gradients.get(name) or _zeros(layer.tape.tensor(name).shape()) for name in layer.operation.outputs)
    return [layer.tape.add("Concat", *parts, axis=layer.attrs["axis"])]


def _transpose(layer: ForwardLayer) -> list[TapeValue]:
    order = layer.attrs.get("perm")
    return [layer.dy.then("Transpose", **({"perm": np.argsort(order).tolist()} if order else {}))]


def _depth_to_space(layer: ForwardLayer) -> list[TapeValue]:
    block = layer.attrs["blocksize"]
    _, channels, _, _ = layer.x.dims
    dx = layer.dy.then("SpaceToDepth", blocksize=block)
    if layer.attrs["mode"] == "DCR":
        return [dx]
    if not isinstance(channels, int):
        raise NoGradientError("the number of its channels is not fixed")
    return [dx.then("Gather", np.arange(channels).reshape(block**2, -1).T.ravel().tolist(), axis=1)]


def _resize(layer: ForwardLayer) -> list[TapeValue]:
    """The gradient of Resize, which is linear along each axis. Resizing an identity matrix gives that axis's matrix."""
    x, dx = layer.x, layer.dy
    options = {name: value for name, value in layer.operation.attrs.items() if name != "axes"}
    if layer.attrs["keep_aspect_ratio_policy"] != "stretch" or "crop" in layer.attrs["coordinate_transformation_mode"]:
        raise NoGradientError("it crops, or keeps the aspect ratio")
    scales = given if (given := layer.optional(2)) and given.dims != (0,) else None
    for number, axis in enumerate(axis % x.rank for axis in layer.attrs.get("axes") or range(x.rank)):
        is_kept = x.dims[axis] is not None and x.dims[axis] == layer.y.dims[axis]
        if is_kept and (not scales or scales.numbers[number] == 1):
            continue
        identity = _zeros(x.extent(axis).then("Tile", [2])).then("EyeLike")
        target = (_entry(scales, number), None) if scales else (None, layer.y.extent(axis))
        matrix = identity.then("Resize", None, *target, axes=[0], **options)
        order = list(range(x.rank))
        summed = max(x.rank - 2, 0)  # the axis that MatMul sums over
        order[axis], order[summed] = order[summed], order[axis]
        dx = matrix.then("Transpose").then("MatMul", dx.then("Transpose", perm=order)).then("Transpose", perm=order)
    return [dx]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), lambda layer: [layer.dy.shaped_like(layer.x)]),
    **dict.fromkeys(("Cast", "CastLike", "Dropout", "Identity"), lambda layer: [layer.dy]),
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda layer: [layer.dy.summed_to(layer.x)],
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_tuples,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": lambda layer: [layer.dy.then("DepthToSpace", **layer.operation.attrs)],
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": lambda layer: [layer.dy.then("Trilu", layer.optional(1), **layer.operation.attrs)],
}
