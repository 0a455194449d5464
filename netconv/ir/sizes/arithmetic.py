"""Evaluates a layer of shape arithmetic on sizes that vary."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from netconv.ir.operation import Operation, fingerprint
from netconv.ir.ops.record import Call, Kind, Known, NotKnownError
from netconv.ir.ops.table import record_of
from netconv.ir.rules import Inputs, evaluate, output_types, specialize_known
from netconv.ir.sizes.size import at_each_size, specialized, varies
from netconv.ir.types import STORABLE_TYPES, Array, TensorType


def known_from(kind: TensorType, elements: Array) -> Known:
    """`elements` are objects. Truth values are specialized, as they mostly choose between shapes."""
    if kind.dtype != np.bool_ and any(map(varies, elements.flat)):
        return Known(kind, None, elements)
    return Known.of(np.array(list(map(specialized, elements.flat)), kind.dtype).reshape(elements.shape))


def evaluate_sizes(operation: Operation, opset: int, inputs: Inputs) -> dict[str, Known]:
    """The outputs by name. Every input that the operator reads has a value or `sizes`."""
    record, given = record_of(operation.op), [known for known in inputs if known]
    if any(known.value is None for known in given):
        kinds = output_types(operation, opset, inputs)
        call = Call(operation.op, operation.attributes(opset), inputs, kinds)
        types = [*kinds, *(known.type for known in given if record.kind != Kind.SHAPE_READER)]
        is_plain = all(map(_is_plain, types))
        if is_plain and (elements := _by_rule(call, types)) is not None:
            return {operation.outputs[0]: known_from(kinds[0], elements)}
        if is_plain and record.evaluate and record.kind != Kind.SHAPE_READER:
            with contextlib.suppress(NotKnownError, ArithmeticError, ValueError, IndexError):
                return _by_evaluation(operation, call)
    values = evaluate(operation, opset, [known and specialize_known(known) for known in inputs])
    return {name: Known.of(value) for name, value in values.items()}


def _is_plain(kind: TensorType) -> bool:
    has_fixed_shape = kind.shape is not None and all(type(dim) is int for dim in kind.shape)
    return has_fixed_shape and kind.dtype is not None and kind.dtype.name in STORABLE_TYPES


def _by_rule(call: Call, types: Sequence[TensorType]) -> Array | None:
    """This keeps the sizes' polynomials, so that equal ones are seen to be equal."""
    rule = record_of(call.op).sizes
    if rule and all(kind.dtype is not None and kind.dtype.kind in "bi" for kind in types):
        with contextlib.suppress(NotKnownError, ValueError, IndexError):
            elements = rule(call).reshape(call.result_shape)
            limit = 1 << 8 * call.result_dtype.itemsize - 1
            if all(-limit <= element < limit for element in elements.flat):
                return elements
    return None


def _by_evaluation(operation: Operation, call: Call) -> dict[str, Known]:
    described = tuple(known and (known.type, fingerprint(known.value)) for known in call.inputs)
    key = call.op, fingerprint(operation.attrs), described, *call.outputs
    varying = [size for known in call.inputs if known and known.sizes is not None for size in known.sizes.flat]
    bare = [known and replace(known, sizes=None) for known in call.inputs]
    results = iter(_elements(_Layer(key, replace(call, inputs=bare)), *varying))
    outputs = {}
    for name, kind in zip(operation.outputs, call.outputs, strict=True):
        shape: Any = kind.shape
        outputs[name] = known_from(
            kind, np.array([*itertools.islice(results, math.prod(shape))], object).reshape(shape)
        )
    return {name: known for name, known in outputs.items() if name}


@dataclass(frozen=True)
class _Layer:
    """Equal for layers that compute the same, so that a network's repeated blocks share their results."""

    key: Hashable
    call: Call = field(compare=False)


@at_each_size
def _elements(layer: _Layer, *varying: Any) -> tuple[Any, ...]:
    """Those of all outputs, given those of the inputs that have no value."""
    call, rest, inputs = layer.call, iter(varying), []
    for known in call.inputs:
        if known and known.value is None:
            shape: Any = known.type.shape
            known = Known.of(np.array([*itertools.islice(rest, math.prod(shape))], known.type.dtype).reshape(shape))
        inputs.append(known)
    with np.errstate(all="ignore"):
        results: Any = record_of(call.op).evaluate(replace(call, inputs=inputs))  # type: ignore[misc]
        listed = zip(results if isinstance(results, list) else [results], call.outputs, strict=True)
        return tuple(element for result, kind in listed for element in np.asarray(result, kind.dtype).ravel().tolist())
