"""Changes the batch size of a model that was exported at a fixed one."""

from collections.abc import Mapping, Sequence

import onnx_graphsurgeon as gs

from netconv.model.batch_tracking import BatchTracker
from netconv.model.binding import MOST_ELEMENTS, Binder
from netconv.model.editing import drop_unread, pin_input_shapes
from netconv.model.errors import NetconvError
from netconv.model.graph import Model, redirect_readers
from netconv.model.records import Decision
from netconv.model.signature import check_given_shapes, concrete_shapes, fits, has_batch, input_types
from netconv.model.types import Dimension, Shape
from netconv.runtime.lowering.table import LOWERINGS
from netconv.runtime.support import check_support


def set_input_shapes(model: Model, given: Mapping[str, Shape], batch: int | None) -> None:
    """Pins the given shapes and the batch. Other dynamic sizes stay so, unless the model must be re-batched."""
    check_given_shapes(model, given, batch)
    pinned: dict[str, Sequence[Dimension]] = {
        name: (batch, *kind.shape[1:])
        for name, kind in input_types(model).items()
        if batch and kind.shape and has_batch(model, name)
    }
    pinned |= given
    if not all(
        fits(shape[:1], kind.shape and kind.shape[:1])
        for name, kind in input_types(model).items()
        if (shape := pinned.get(name))
    ):
        rebatch_if_fixed(model, concrete_shapes(model, given, batch))
    else:
        pin_input_shapes(model, pinned)


def rebatch_if_fixed(model: Model, shapes: Mapping[str, Shape]) -> None:
    """Makes the model take these shapes, if they differ from its own in a fixed first axis."""
    fixed = {t.name: t.shape[0] for t in model.graph.inputs if t.shape and isinstance(t.shape[0], int)}
    changes = {name: (old, shapes[name][0]) for name, old in fixed.items() if old != shapes[name][0]}
    if not changes:
        return
    if len(set(changes.values())) > 1:
        raise NetconvError(f"The inputs {', '.join(map(repr, changes))} must change their batch size alike.")
    ((old, new),) = set(changes.values())
    check_support(model)
    old_shapes = {name: (old, *shape[1:]) if name in changes else shape for name, shape in shapes.items()}
    binding = Binder(model, LOWERINGS).bind(old_shapes, host_limit=MOST_ELEMENTS)

    # Whatever followed from the old shapes becomes a constant, and those that hold the batch are then rewritten.
    before = {node.name for node in model.graph.nodes}
    for tensor in list(model.tensors()):
        bound = binding.tensors[tensor.name]
        if bound.is_constant and not isinstance(tensor, gs.Constant) and bound.origin:
            if model.is_output(tensor):
                raise NetconvError(f"The batch size cannot be changed: the output {tensor.name!r} follows from it.")
            assert bound.value is not None
            redirect_readers(tensor, model.new_constant(tensor.name, bound.value))
    drop_unread(model)
    tracker = BatchTracker(model, binding, changes, old, new)
    for node in model.graph.nodes:
        tracker.follow(node)
    drop_unread(model)
    gone = sorted(before - {node.name for node in model.graph.nodes})
    model.decisions += [Decision("re-batch", (name,), "applied", "it follows from the fixed shapes") for name in gone]
    pin_input_shapes(model, shapes)
