"""Writes operators in an older opset than the model's, and tells passes what that opset cannot express."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from netconv.base.errors import UnsupportedError
from netconv.ir.assembly import capture, released
from netconv.ir.functions import function_body
from netconv.ir.inference import infer_in_scope, subgraph_inputs
from netconv.ir.names import Names
from netconv.ir.operation import Operation, Subgraph
from netconv.ir.ops.generators import constant_of
from netconv.ir.ops.record import Known
from netconv.ir.opsets.control import if_with_equal_shapes
from netconv.ir.opsets.editor import BECAME_INPUTS, LayerEditor, NoSuchFormError, require
from netconv.ir.opsets.element_types import check_types
from netconv.ir.opsets.old_forms import OLD_FORMS
from netconv.ir.rules import Inputs
from netconv.ir.schemas import default_attributes, schema_of
from netconv.ir.types import FLOAT32, Array

# The opsets that added these values of string attributes.
_ADDED_VALUES: Mapping[str, Mapping[str, int]] = {
    "Pad": {"wrap": 19},
    "Resize": {"half_pixel_symmetric": 19},
    **{op: {"max": 18, "min": 18, "mean": 29} for op in ("ScatterElements", "ScatterND")},
}
_UNSTABLY_DEFINED = ("GroupNormalization", "LayerNormalization")


@dataclass
class Downgrader:
    """Rewrites operations of `opset` for the older `target`. New constants go into `constants`."""

    opset: int
    target: int
    constants: dict[str, Array]
    names: Names
    source_opset: int
    source_layers: Collection[tuple[str, str]]  # name and operator

    def downgrade(self, operations: Iterable[Operation], scope: MutableMapping[str, Known]) -> list[Operation]:
        written = []
        for operation in operations:
            scope.update((name, Known.of(self.constants[name])) for name in operation.inputs if name in self.constants)
            if operation.outputs[0] not in scope:
                infer_in_scope(operation, self.opset, scope)
            try:
                written += self._as_loops(operation, scope) or self._downgrade(
                    self._with_bodies(operation, scope), scope
                )
            except NoSuchFormError as problem:
                raise operation.error(f"opset {self.target} cannot express it: {problem}.", UnsupportedError) from None
        return written

    def _layer(self, operation: Operation, scope: Mapping[str, Known]) -> LayerEditor:
        return LayerEditor(
            released(operation), self.target, self.opset, scope, self.constants, self.names, self.source_opset
        )

    def _as_loops(self, operation: Operation, scope: MutableMapping[str, Known]) -> list[Operation]:
        """Returns the Loops that an If must become, or else nothing.

        It infers the shapes before the branches change.
        """
        if operation.op != "If" or self.target >= 11:
            return []
        if_with_equal_shapes(layer := self._layer(operation, scope))
        if layer.operation.op == "If":
            return []
        capture(layer.operation)
        return self.downgrade([*layer.before, layer.operation], scope)

    def _with_bodies(self, operation: Operation, scope: MutableMapping[str, Known]) -> Operation:
        operation = released(operation)
        for body in operation.subgraphs.values():
            parameters = subgraph_inputs(operation, body, [None] * len(operation.inputs))
            body.operations = self.downgrade(body.operations, ChainMap(parameters, scope))
        return operation

    def _downgrade(self, operation: Operation, scope: MutableMapping[str, Known]) -> list[Operation]:
        layer = self._layer(operation, scope)
        own_names = (
            operation.name,
            operation.name.removesuffix(f"/{operation.op}"),
        )  # upgrading may have made two of one
        is_from_source = any((name, operation.op) in self.source_layers for name in own_names)
        layer.is_native = is_from_source and self.target == self.source_opset
        try:
            _rewrite(layer, self.opset)
        except NoSuchFormError:
            types = {name: scope[name].type for name in operation.inputs if name in scope}
            is_typed = all(name in types and types[name].dtype is not None for name in filter(None, operation.inputs))
            has_definition = is_typed and operation.op not in _UNSTABLY_DEFINED
            if not has_definition or not (body := function_body(operation, self.opset, types)):
                raise
            return self.downgrade(self._inlined(operation, body), scope)
        capture(layer.operation)
        return [*self.downgrade(layer.before, scope), layer.operation, *self.downgrade(layer.after, scope)]

    def _inlined(self, operation: Operation, body: Subgraph) -> list[Operation]:
        """Returns ONNX's own definition of an operator that the opset lacks."""
        require(not any(inner.subgraphs for inner in body.operations), "it came later")
        names = {
            "": "",
            **dict.fromkeys(body.parameters, ""),
            **dict(zip(body.parameters, operation.inputs, strict=False)),
        }
        names |= {own: name for own, name in zip(body.outputs, operation.outputs, strict=False) if name}
        operations = []
        for inner in body.operations:
            names |= {own: self.names.fresh(f"{operation.name}/{own}") for own in inner.outputs if own not in names}
            inputs, outputs = ([names[own] for own in side] for side in (inner.inputs, inner.outputs))
            if inner.op == "Constant":
                self.constants[outputs[0]] = constant_of(inner.attrs)
            else:
                name = self.names.fresh(f"{operation.name}/{inner.op}")
                operations.append(replace(inner, name=name, inputs=inputs, outputs=outputs))
        return operations


def obstacle_in_opset(operation: Operation, inputs: Inputs, opset: int, target: int, source_opset: int) -> str | None:
    """Returns why the target opset cannot express the operation as one node, or None if it can."""
    scope = {name: known for name, known in zip(operation.inputs, inputs, strict=True) if known}
    layer = LayerEditor(released(operation), target, opset, scope, {}, Names(()), source_opset)
    try:
        _rewrite(layer, opset)
        require(not layer.before and not layer.after, "it would take several nodes")
    except NoSuchFormError as problem:
        return f"opset {target} cannot express its {operation.op}: {problem}"
    return None


def _rewrite(layer: LayerEditor, opset: int) -> None:
    new = schema_of(layer.operation.op, opset)
    if new is None or (new.since_version <= layer.opset and layer.operation.op not in OLD_FORMS):
        return
    defaults = default_attributes(layer.operation.op, opset)
    for edit in OLD_FORMS.get(layer.operation.op, ()):
        edit(layer)
    _inputs_to_attributes(layer)
    if (old := schema_of(layer.operation.op, layer.opset)) is None:
        return require(layer.is_native, "it came later")  # ONNX Runtime has some operators from before their time
    _fit_attributes(layer, old, defaults)
    inputs, outputs = layer.operation.inputs, layer.operation.outputs
    for names, most, side in ((inputs, old.max_input, "inputs"), (outputs, old.max_output, "outputs")):
        require(not any(names[most:]), f"it had fewer {side}")
        del names[most:]
    if not layer.is_native:
        check_types(layer, old)


def _inputs_to_attributes(layer: LayerEditor) -> None:
    since, moved = BECAME_INPUTS.get(layer.operation.op, (0, {}))
    for name, (position, dtype) in moved.items() if layer.opset < since else ():
        if layer.input(position):
            value = layer.value(position).ravel()
            if name in ("axis", "k") or dtype in (None, FLOAT32):
                with np.errstate(over="ignore"):
                    fits = value.dtype != np.float64 or np.array_equal(value.astype(FLOAT32), value, equal_nan=True)
                require(fits, f"its {name} was a float32")
                layer.attrs[name] = value.item() if dtype and dtype.kind == "i" else float(value.item())
            elif value.size or name != "axes":
                layer.attrs[name] = value.tolist()
            layer.set_input(position, "")


def _fit_attributes(layer: LayerEditor, old: onnx.defs.OpSchema, defaults: Mapping[str, Any]) -> None:
    attrs = layer.attrs
    if attrs.get("axes"):
        attrs.pop("noop_with_empty_axes", None)
    for name, value in list(attrs.items()):
        if name not in old.attributes:
            is_neutral = value == defaults.get(name) or (name == "dilations" and set(value) <= {1})
            require(is_neutral, f"it had no attribute {name}")
            del attrs[name]
        elif isinstance(value, str):
            require(layer.opset >= _ADDED_VALUES.get(old.name, {}).get(value, 0), f"its {name} could not be {value}")
        elif name in ("axis", "axes") and layer.opset < 11 and (rank := _rank_for_axes(layer)) is not None:
            attrs[name] = np.where(np.less(value, 0), np.add(value, rank), value).tolist()


def _rank_for_axes(layer: LayerEditor) -> int | None:
    """Returns the rank that a negative axis counts back from, if it is known."""
    op = layer.operation.op
    shapes = (layer.known(p).type.shape for p in range(len(layer.operation.inputs) if op == "Concat" else 1))
    if (shape := next((shape for shape in shapes if shape is not None), None)) is None:
        return None
    if op == "Unsqueeze":
        return len(shape) + len(layer.attrs["axes"])
    return len(shape) + 1 if op == "OneHot" else len(shape)
