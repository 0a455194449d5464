"""Follows the batch through a graph, and rewrites the constants that hold its size.

Each layer must treat the items of the batch apart from each other. One that is not known to
is refused, so a wrong guess about where the batch lies ends in an error, never in a wrong result.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from netconv.analysis.bound import Binding
from netconv.base.errors import NetconvError
from netconv.ir.graph import Model, detach, optional_input, values_of
from netconv.ir.node import Constant, Node, Tensor, turn_into_constant
from netconv.ir.operation import Operation
from netconv.ir.ops.einsum import labels_of
from netconv.ir.ops.record import Batch, Kind, Known, NotKnownError
from netconv.ir.ops.table import record_of
from netconv.ir.rules import evaluate
from netconv.ir.types import Array, Shape, TensorType

# The input that lists the result's sizes, and that the rule rewrites.
_TARGET_SHAPE_INPUTS: dict[Batch | None, int] = {Batch.EXPAND: 1, Batch.RESHAPE: 1, Batch.RESIZE: 3}


@dataclass(frozen=True)
class _Place:
    """Where a tensor has its batch: as a factor of the extent of `axis`, inside a factor of `outer`."""

    axis: int
    outer: int = 1


class _MixesItemsError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _MixesItemsError


def _broadcasts_to(value: Array, wanted: Any) -> bool:
    try:
        return bool(np.array_equal(np.broadcast_to(value, wanted.shape), wanted))
    except ValueError:
        return False


class BatchTracker:
    def __init__(self, model: Model, binding: Binding, batched_inputs: Iterable[str], old: int, new: int) -> None:
        self._model = model
        self._binding = binding
        self._old, self._new = old, new
        self._places = dict.fromkeys(batched_inputs, _Place(0))
        self._new_values: dict[str, Any] = {}  # of frozen tensors; None if there is none
        self._repeated: set[tuple[str, int]] = set()
        self._rules: dict[Batch | None, Callable[[Node], _Place]] = {
            Batch.BROADCAST: self._elementwise,
            Batch.CONCAT: self._concat,
            Batch.EINSUM: self._einsum,
            Batch.EVERY_INPUT: self._batches_together,
            Batch.EXPAND: self._expand,
            Batch.FIRST_AXIS: self._item_by_item,
            Batch.GATHER: self._gather,
            Batch.OTHER_AXES: self._on_axes,
            Batch.PRODUCT: self._product,
            Batch.RECURRENT: self._recurrent,
            Batch.RESHAPE: self._reshape,
            Batch.RESIZE: self._resize,
            Batch.TRANSPOSE: self._transpose,
        }

    def freeze(self, node: Node) -> None:
        """Replaces shape arithmetic by its old value, and notes what it would give at the new batch size."""
        outputs = [tensor for tensor in node.outputs if tensor.name]
        values = self._at_new_size(node)
        detach(node)
        for tensor in outputs:
            turn_into_constant(tensor, np.asarray(self._binding.tensors[tensor.name].value))
            self._new_values[tensor.name] = values.get(tensor.name)

    def _at_new_size(self, node: Node) -> dict[str, Array]:
        """The node's outputs at the new batch size. There are none if its arithmetic only works at the old size."""
        if record_of(node.op).kind == Kind.SHAPE_READER and (place := self._places.get(node.inputs[0].name)):
            shape = tuple(self._rebatched(self._shape(node.inputs[0]), place).tolist())
            return evaluate(Operation.of(node), self._model.opset, [Known(TensorType(node.inputs[0].dtype, shape))])
        old = {t.name: self._binding.tensors[t.name].value for t in node.inputs if t.name}
        if all(
            np.array_equal(self._new_values.get(name, value), value) for name, value in old.items() if value is not None
        ):
            return {t.name: np.asarray(self._binding.tensors[t.name].value) for t in node.outputs if t.name}
        new = {name: self._new_values.get(name, value) for name, value in old.items()}
        known = {name: Known.of(value) for name, value in new.items() if value is not None}
        with contextlib.suppress(NetconvError):
            return (
                evaluate(Operation.of(node), self._model.opset, [known.get(t.name) for t in node.inputs])
                if len(known) == len(new)
                else {}
            )
        return {}

    def follow(self, node: Node) -> None:
        expected = {p: self._new_values[t.name] for p, t in enumerate(node.inputs) if t.name in self._new_values}
        try:
            if any(tensor.name in self._places for tensor in node.inputs):
                batch = record_of(node.op).batch
                _require(batch in self._rules)
                place = self._rules[batch](node)
                for tensor in filter(lambda output: output.name, node.outputs):
                    self._places.setdefault(tensor.name, place)
                expected.pop(_TARGET_SHAPE_INPUTS.get(batch, -1), None)
            # The batch size may also be data, as in a column of item numbers or a division by it.
            for position, value in expected.items():
                is_alike = (node.name, position) in self._repeated
                _require(is_alike if value is None else _broadcasts_to(values_of(node.inputs[position]), value))
        except _MixesItemsError:
            raise Operation.of(node).error(
                f"it keeps the batch size from changing from {self._old} to {self._new}, as it is not known to "
                "treat the items apart. Export the model with a dynamic batch, or at that size."
            ) from None

    def check_outputs(self) -> None:
        for tensor in self._model.graph.outputs:
            is_interleaved = self._places.get(tensor.name, _Place(0)).outer > 1
            value: Any = self._new_values.get(tensor.name)
            if is_interleaved or (tensor.name in self._new_values and not np.array_equal(value, values_of(tensor))):
                raise NetconvError(
                    f"The batch size cannot be changed: the output {tensor.name!r} would not keep its items apart."
                )

    def _shape(self, tensor: Tensor) -> Shape:
        return tuple(tensor.shape) if isinstance(tensor, Constant) else self._binding.tensors[tensor.name].shape

    def _value(self, node: Node, position: int) -> Array | None:
        if (tensor := optional_input(node, position)) is None:
            return None
        value = tensor.values if isinstance(tensor, Constant) else self._binding.tensors[tensor.name].value
        _require(value is not None)
        return np.asarray(value)

    def _integers(self, node: Node, position: int) -> list[int]:
        value = self._value(node, position)
        return [] if value is None else [int(item) for item in value.ravel()]

    def _attribute(self, node: Node, name: str) -> int:
        return int(Operation.of(node).attributes(self._model.opset).get(name, 0))

    def _only_first(self, node: Node) -> _Place:
        _require(not any(tensor.name in self._places for tensor in node.inputs[1:]))
        return self._places[node.inputs[0].name]

    def _rebatched(self, shape: Iterable[int], place: _Place) -> Array:
        return np.array([n // self._old * self._new if a == place.axis else n for a, n in enumerate(shape)], np.int64)

    def _repeat(self, node: Node, position: int, place: _Place) -> None:
        """Gives a constant input that is the same for every item as many items as the batch."""
        value = self._value(node, position)
        assert value is not None
        _require(value.shape[place.axis] % (place.outer * self._old) == 0)
        items = value.reshape(math.prod(value.shape[: place.axis]) * place.outer, self._old, -1)
        _require((items == items[:, :1]).all())
        repeated = np.repeat(items[:, :1], self._new, axis=1).reshape(self._rebatched(value.shape, place))
        self._model.set_constant_input(node, position, node.inputs[position].name, repeated)
        self._repeated.add((node.name, position))

    def _broadcast(self, node: Node, positions: Collection[int], rank: int) -> _Place:
        """The batch's place after broadcasting. An input without a batch must be the same for every item."""
        shifts = {p: rank - len(self._shape(node.inputs[p])) for p in positions if optional_input(node, p) is not None}
        own = {p: self._places[node.inputs[p].name] for p in shifts if node.inputs[p].name in self._places}
        places = {replace(place, axis=place.axis + shifts[p]) for p, place in own.items()}
        _require(len(places) == 1)
        (place,) = places
        extents = {self._shape(node.inputs[p])[given.axis] for p, given in own.items()}
        _require(len(extents) == 1)
        for position, shift in shifts.items():
            axis = place.axis - shift
            if position not in own and axis >= 0 and (extent := self._shape(node.inputs[position])[axis]) != 1:
                _require(extent in extents)
                self._repeat(node, position, replace(place, axis=axis))
        return place

    def _elementwise(self, node: Node) -> _Place:
        count = 1 if node.op == "CastLike" and node.inputs[0].name in self._places else len(node.inputs)
        return self._broadcast(node, range(count), len(self._shape(node.outputs[0])))

    def _item_by_item(self, node: Node) -> _Place:
        place = self._only_first(node)
        _require(place.axis == 0 and not any(tensor.name for tensor in node.outputs[1:]))
        return place

    def _batches_together(self, node: Node) -> _Place:
        _require(all(self._places.get(tensor.name) == _Place(0) for tensor in node.inputs[:3]))
        if node.op == "Attention" and (mask := optional_input(node, 3)) is not None:
            shape = self._shape(mask)
            if mask.name in self._places:
                _require(len(shape) == 4 and self._places[mask.name] == _Place(0))
            elif len(shape) == 4 and shape[0] > 1:
                self._repeat(node, 3, _Place(0))
        _require(all(self._places.get(tensor.name) == _Place(0) for tensor in node.inputs[4:] if tensor.name))
        return _Place(0)

    def _on_axes(self, node: Node) -> _Place:
        place, rank = self._only_first(node), len(self._shape(node.inputs[0]))
        try:
            axes = {axis % rank for axis in record_of(node.op).along(self._binding.call(node, self._model.opset))}
        except NotKnownError:
            raise _MixesItemsError from None
        _require(place.axis not in axes)
        drops_axes = len(self._shape(node.outputs[0])) < rank
        return replace(place, axis=place.axis - sum(axis < place.axis for axis in axes if drops_axes))

    def _einsum(self, node: Node) -> _Place:
        """The batch's place after an Einsum. It must have one label, which the result keeps."""
        operands, result = labels_of(self._binding.call(node, self._model.opset))
        own = {p: self._places[tensor.name] for p, tensor in enumerate(node.inputs) if tensor.name in self._places}
        found = {
            (operands[p][place.axis], place.outer, self._shape(node.inputs[p])[place.axis]) for p, place in own.items()
        }
        label, outer, _ = found.pop()
        _require(not found and label in result and all(labels.count(label) <= 1 for labels in operands))
        for position, labels in enumerate(operands):
            if position not in own and label in labels and self._shape(node.inputs[position])[labels.index(label)] > 1:
                self._repeat(node, position, _Place(labels.index(label), outer))
        return _Place(result.index(label), outer)

    def _concat(self, node: Node) -> _Place:
        places = {self._places[tensor.name] for tensor in node.inputs if tensor.name in self._places}
        place = places.pop()
        _require(not places and place.axis != self._attribute(node, "axis") % len(self._shape(node.outputs[0])))
        _require(len({self._shape(tensor)[place.axis] for tensor in node.inputs}) == 1)
        for position, tensor in enumerate(node.inputs):
            if tensor.name not in self._places:
                self._repeat(node, position, place)
        return place

    def _gather(self, node: Node) -> _Place:
        data, indices = node.inputs
        axis = self._attribute(node, "axis") % len(self._shape(data))
        if data.name not in self._places:
            return replace(self._places[indices.name], axis=self._places[indices.name].axis + axis)
        place = self._only_first(node)
        _require(place.axis != axis)
        return place if place.axis < axis else replace(place, axis=place.axis + len(self._shape(indices)) - 1)

    def _transpose(self, node: Node) -> _Place:
        place = self._only_first(node)
        order = node.attrs.get("perm") or range(len(self._shape(node.inputs[0])))[::-1]
        return replace(place, axis=order.index(place.axis))

    def _product(self, node: Node) -> _Place:
        second, rank = record_of(node.op).second_factor, len(self._shape(node.outputs[0]))
        a, b = node.inputs[0], node.inputs[second]
        _require(len(self._shape(a)) > 1 and len(self._shape(b)) > 1 and not node.attrs.get("transA"))
        if node.op != "Gemm":  # a scale or zero point for each row would have to follow the batch
            for position, tensor in enumerate(node.inputs):
                if tensor.name and position not in (0, second):
                    shape = self._shape(tensor)
                    is_for_columns = position in (3, 4, 5)
                    _require(
                        tensor.name not in self._places
                        and (math.prod(shape) == 1 or (is_for_columns and len(shape) == 1))
                    )
        if len(self._shape(b)) == 2:
            _require(b.name not in self._places)
            place = self._broadcast(node, [0, 2] if node.op == "Gemm" else [0], rank)
            _require(place.axis < rank - 1 and a.name in self._places)
        else:
            place = self._broadcast(node, [0, second], rank)
            _require(place.axis < rank - 2)
        return place

    def _reshape(self, node: Node) -> _Place:
        """The batch keeps its place in the flat order. A batch of 1 fits several axes, and takes the likeliest."""
        place, source, target = self._only_first(node), self._shape(node.inputs[0]), self._shape(node.outputs[0])
        before = math.prod(source[: place.axis]) * place.outer
        fitting = [
            _Place(axis, before // outer)
            for axis, extent in enumerate(target)
            if (outer := math.prod(target[:axis]))
            and before % outer == 0
            and extent % (before // outer * self._old) == 0
        ]
        if node.op in ("Squeeze", "Unsqueeze") and (axes := self._integers(node, 1)):
            longer, shorter = (source, target) if node.op == "Squeeze" else (target, source)
            kept = [axis for axis in range(len(longer)) if axis not in {given % len(longer) for given in axes}]
            moves = dict(zip(kept, range(len(shorter)), strict=True) if node.op == "Squeeze" else enumerate(kept))
            fitting = [replace(place, axis=moves[place.axis])] if place.axis in moves else fitting
        _require(fitting)
        place = min(
            fitting, key=lambda fit: (target[fit.axis] != self._old, fit.axis == len(target) - 1, fit.outer > 1)
        )
        node.op, node.attrs, node.inputs = "Reshape", {"allowzero": 1}, node.inputs[:2]
        self._model.set_constant_input(node, 1, f"{node.name}.shape", self._rebatched(target, place))
        return place

    def _expand(self, node: Node) -> _Place:
        place, source, target = self._only_first(node), self._shape(node.inputs[0]), self._shape(node.outputs[0])
        moved = replace(place, axis=place.axis + len(target) - len(source))
        _require(source[place.axis] == target[moved.axis])
        self._model.set_constant_input(node, 1, f"{node.name}.shape", self._rebatched(target, moved))
        return moved

    def _resize(self, node: Node) -> _Place:
        place, source, target = self._only_first(node), self._shape(node.inputs[0]), self._shape(node.outputs[0])
        axes = [axis % len(source) for axis in node.attrs.get("axes") or range(len(source))]
        if place.axis in axes:
            scales, roi, position = self._value(node, 2), self._value(node, 1), axes.index(place.axis)
            _require(source[place.axis] == target[place.axis])
            _require(node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch")
            _require(scales is None or not scales.size or scales[position] == 1)
            _require(roi is None or not roi.size or roi[position :: len(axes)].tolist() == [0, 1])
            if sizes := self._integers(node, 3):
                self._model.set_constant_input(node, 3, f"{node.name}.sizes", self._rebatched(sizes, _Place(position)))
        return place

    def _recurrent(self, node: Node) -> _Place:
        state = _Place(0 if node.attrs.get("layout") else 1)
        _require(self._places.get(node.inputs[0].name) == state)
        for position, tensor in list(enumerate(node.inputs))[1:]:
            expected = {4: _Place(0), 5: state, 6: state}.get(position)
            if tensor.name in self._places:
                _require(self._places[tensor.name] == expected)
            elif tensor.name and expected:
                self._repeat(node, position, expected)
        if node.outputs[0].name:
            self._places[node.outputs[0].name] = _Place(2 * state.axis)
        return state
