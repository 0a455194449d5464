"""Evaluates a layer of shape arithmetic on sizes that vary."""

import contextlib
from collections.abc import Sequence

import numpy as np

from netconv.ir.operation import Operation
from netconv.ir.ops.record import Call, Kind, Known, NotKnownError
from netconv.ir.ops.table import record_of
from netconv.ir.rules import Inputs, evaluate, output_types, specialize_known
from netconv.ir.size_formulas import apply_formula, has_formula
from netconv.ir.sizes.size import specialized, varies
from netconv.ir.types import STORABLE_TYPES, Array, TensorType


def known_from(kind: TensorType, elements: Array) -> Known:
    """A tensor from an array of objects, which are numbers or sizes.

    Truth values are specialized, as they mostly choose between shapes.
    """
    if kind.dtype != np.bool_ and any(map(varies, elements.flat)):
        return Known(kind, None, elements)
    return Known.of(np.array(list(map(specialized, elements.flat)), kind.dtype).reshape(elements.shape))


def evaluate_sizes(operation: Operation, opset: int, inputs: Inputs) -> dict[str, Known]:
    """The outputs by name. Every input that the operator reads must have a value or `sizes`.

    If a size program cannot compute the layer, the sizes that it reads are specialized.
    """
    record, given = record_of(operation.op), [known for known in inputs if known]
    if any(known.value is None for known in given):
        kinds = output_types(operation, opset, inputs)
        call = Call(operation.op, operation.attributes(opset), inputs, kinds)
        types = [*kinds, *(known.type for known in given if record.kind != Kind.SHAPE_READER)]
        is_plain = all(map(_is_plain, types))
        if is_plain and (elements := _by_rule(call, types)) is not None:
            return {operation.outputs[0]: known_from(kinds[0], elements)}
        if is_plain and has_formula(call):
            with contextlib.suppress(NotKnownError, ArithmeticError, ValueError, IndexError):
                return _by_formula(operation, call)
    values = evaluate(operation, opset, [known and specialize_known(known) for known in inputs])
    return {name: Known.of(value) for name, value in values.items()}


def would_specialize(operation: Operation, opset: int, inputs: Inputs) -> bool:
    """Whether the layer reads values that vary, and a size program has no instructions for it."""
    is_varying = any(known and known.value is None and known.sizes is not None for known in inputs)
    if not is_varying or record_of(operation.op).kind == Kind.SHAPE_READER:
        return False
    return not has_formula(Call(operation.op, operation.attributes(opset), inputs, ()))


def _is_plain(kind: TensorType) -> bool:
    has_fixed_shape = kind.shape is not None and all(type(dim) is int for dim in kind.shape)
    return has_fixed_shape and kind.dtype is not None and kind.dtype.name in STORABLE_TYPES


def _by_rule(call: Call, types: Sequence[TensorType]) -> Array | None:
    """Applies the rule for integers that inference uses too."""
    rule = record_of(call.op).sizes
    if rule and all(kind.dtype is not None and kind.dtype.kind in "bi" for kind in types):
        with contextlib.suppress(NotKnownError, ValueError, IndexError):
            elements = rule(call).reshape(call.result_shape)
            limit = 1 << 8 * call.result_dtype.itemsize - 1
            if all(-limit <= element <= limit - 1 for element in elements.flat):
                return elements
    return None


def _by_formula(operation: Operation, call: Call) -> dict[str, Known]:
    results = zip(operation.outputs, call.outputs, apply_formula(call), strict=True)
    return {name: known_from(kind, elements) for name, kind, elements in results if name}
