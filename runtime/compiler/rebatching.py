"""Changes the batch size of a model that was exported at a fixed one."""

from collections.abc import Mapping

from netconv.analysis.binding import Binder
from netconv.analysis.bound import Origin
from netconv.analysis.signature import concrete_shapes, fits, given_shapes, input_types
from netconv.base.errors import NetconvError
from netconv.base.limits import MOST_ELEMENTS
from netconv.ir.copying import copy_model
from netconv.ir.editing import fix_input_shapes
from netconv.ir.graph import Model
from netconv.ir.records import Decision
from netconv.ir.types import Shape
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.support import check_support


def set_input_shapes(model: Model, given: Mapping[str, Shape], batch: int | None) -> None:
    """Fixes the given shapes and the batch. Other dynamic sizes stay so, unless the model must be re-batched."""
    fixed = given_shapes(model, given, batch)
    if not all(
        fits(shape[:1], kind.shape and kind.shape[:1])
        for name, kind in input_types(model).items()
        if (shape := fixed.get(name))
    ):
        _rebatch(model, concrete_shapes(model, given, batch))
    else:
        fix_input_shapes(model, fixed)


def rebatched(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """A copy that takes these shapes if they differ from the model's in a fixed first axis, or else the model."""
    if _batch_changes(model, shapes):
        model = copy_model(model)
        _rebatch(model, shapes)
    return model


def _batch_changes(model: Model, shapes: Mapping[str, Shape]) -> dict[str, tuple[int, int]]:
    """The old and the new batch size of each input whose fixed batch changes."""
    fixed = {name: t.shape[0] for name, t in input_types(model).items() if t.shape and isinstance(t.shape[0], int)}
    return {name: (old, shapes[name][0]) for name, old in fixed.items() if old != shapes[name][0]}


def _rebatch(model: Model, shapes: Mapping[str, Shape]) -> None:
    from netconv.analysis.batch_tracking import BatchTracker  # few conversions need it

    if not (changes := _batch_changes(model, shapes)):
        return
    if model.training_states:
        raise NetconvError("A training step keeps its fixed batch. Make it from its source again, with --batch.")
    if len(set(changes.values())) > 1:
        raise NetconvError(f"The inputs {', '.join(map(repr, changes))} must change their batch size alike.")
    ((old, new),) = set(changes.values())
    check_support(model)
    old_shapes = {name: (old, *shape[1:]) if name in changes else shape for name, shape in shapes.items()}
    binding = Binder(model, LOWERINGS).bind(old_shapes, host_limit=MOST_ELEMENTS)
    tracker = BatchTracker(model, binding, changes, old, new)
    for node in model.graph.nodes:
        if not any(binding.tensors[t.name].origin == Origin.SHAPES for t in node.outputs if t.name):
            tracker.follow(node)
            continue
        tracker.freeze(node)
        model.decisions.append(Decision("re-batch", (node.name,), "applied", "it follows from the fixed shapes"))
    model.tidy()
    model.placement.forget_detached()
    tracker.check_outputs()
    fix_input_shapes(model, shapes)
