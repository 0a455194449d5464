"""If, Loop and Scan in the forms that they had before opset 11."""

from dataclasses import replace

import numpy as np

from netconv.ir.assembly import capture
from netconv.ir.inference import infer_in_scope
from netconv.ir.operation import Operation, Subgraph
from netconv.ir.opsets.editor import LayerEditor, require
from netconv.ir.types import BOOL, FLOAT32, INT64, UNKNOWN, TensorType, labelled


def loop_with_a_carried_value(layer: LayerEditor) -> None:
    """Gives a Loop an unused value to carry if it has none, since it had to carry at least one."""
    operation = layer.operation
    body = layer.attrs["body"]
    if operation.inputs[2:]:
        return
    before, after, last = (layer.names.fresh(f"{operation.name}/unused") for _ in range(3))
    layer.set_input(2, layer.constant("unused", 0, FLOAT32))
    operation.outputs.insert(0, last)
    layer.attrs["body"] = replace(
        body,
        operations=[*body.operations, Operation(after, "Identity", [before], [after])],
        parameters=[*body.parameters, before],
        outputs=[body.outputs[0], after, *body.outputs[1:]],
        declared=body.declared | dict.fromkeys((before, after), TensorType(FLOAT32, ())),
    )


def scan_with_positive_axes(layer: LayerEditor) -> None:
    first = len(layer.operation.inputs) - layer.attrs["num_scan_inputs"]
    if axes := layer.attrs.get("scan_input_axes"):
        layer.attrs["scan_input_axes"] = [a + layer.rank(first + p) if a < 0 else a for p, a in enumerate(axes)]
    if axes := layer.attrs.get("scan_output_axes"):
        body = layer.attrs["body"]
        positive = []
        for axis, name in zip(axes, body.outputs[-len(axes) :], strict=True):
            shape = body.declared.get(name, UNKNOWN).shape
            require(axis >= 0 or shape is not None, "it had no negative axes, and the rank of an output is not known")
            positive.append(axis + len(shape or ()) + 1 if axis < 0 else axis)
        layer.attrs["scan_output_axes"] = positive


def _result_types(layer: LayerEditor, body: Subgraph) -> list[TensorType]:
    read = [*(name for operation in body.operations for name in operation.inputs), *body.outputs]
    scope = {name: layer.known_as(name) for name in read}
    for operation in body.operations:
        infer_in_scope(operation, layer.model_opset, scope)
    kinds = [scope[name].type for name in body.outputs]
    return [replace(kind, shape=kind.shape and labelled(kind.shape)) for kind in kinds]


def if_with_equal_shapes(layer: LayerEditor) -> None:
    """Turns an If whose branches give different shapes, which was not allowed, into two Loops.

    A Loop may change the shapes of the values that it carries. So each branch becomes a Loop of at most one iteration.
    The second passes on the first's results if it does not run.
    """
    kinds, others = (_result_types(layer, layer.attrs[key]) for key in ("then_branch", "else_branch"))
    if layer.source_opset < 11 or all(a.shape == b.shape for a, b in zip(kinds, others, strict=True)):
        return
    kinds = [other if kind.dtype is None else kind for kind, other in zip(kinds, others, strict=True)]
    require(all(kind.dtype is not None for kind in kinds), "its branches had to give tensors of the same shapes")
    operation = layer.operation
    once = layer.constant("once", 1)
    condition = layer.input(0)
    if layer.known().type.shape != ():
        condition = layer.add("Reshape", condition, layer.constant("scalar", np.zeros(0)))
    placeholders = [layer.constant("placeholder", 0, kind.dtype) for kind in kinds]
    results = [layer.names.fresh(f"{operation.name}/then") for _ in kinds]
    attrs = {"body": _as_loop_body(layer, layer.attrs["then_branch"], kinds)}
    layer.add_node("Loop", [once, condition, *placeholders], attrs, results)
    capture(layer.before[-1])
    operation.op = "Loop"
    operation.inputs = [once, layer.add("Not", condition), *results]
    operation.attrs = {"body": _as_loop_body(layer, layer.attrs["else_branch"], kinds)}


def _as_loop_body(layer: LayerEditor, branch: Subgraph, kinds: list[TensorType]) -> Subgraph:
    name = layer.operation.name
    iteration, goes_on, copy = (layer.names.fresh(f"{name}/{part}") for part in ("iteration", "condition", "condition"))
    ignored = {layer.names.fresh(f"{name}/ignored"): TensorType(kind.dtype, None) for kind in kinds}
    declared = {iteration: TensorType(INT64, ()), **dict.fromkeys((goes_on, copy), TensorType(BOOL, ())), **ignored}
    return Subgraph(
        [*branch.operations, Operation(copy, "Identity", [goes_on], [copy])],
        outputs=[copy, *branch.outputs],
        parameters=[iteration, goes_on, *ignored],
        declared=declared | dict(zip(branch.outputs, ignored.values(), strict=True)),
    )
