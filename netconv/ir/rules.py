"""Applies one operator's rules: its output types, and its value for constant inputs."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx

from netconv.base.errors import gist
from netconv.ir.operation import Operation, Question, fingerprint, split_op
from netconv.ir.ops.record import Call, Known, NotKnownError
from netconv.ir.ops.table import OPERATORS, record_of
from netconv.ir.schemas import INFERENCE_OPSET, schema_of
from netconv.ir.sizes.size import identity, size_hint, specialized, varies, without_guards
from netconv.ir.types import SMALL_TENSOR, STORABLE_TYPES, UNKNOWN, Array, Dimension, TensorType, static_shape

Inputs = Sequence[Known | None]


def output_types(operation: Operation, opset: int, inputs: Inputs) -> list[TensorType]:
    """Infers a type for each output, as far as the inputs decide it. Raises an error if they do not fit."""
    opset = max(opset, INFERENCE_OPSET)
    rule = record_of(operation.op).shape
    try:
        shapes = None
        unknown = [UNKNOWN] * len(operation.outputs)
        with contextlib.suppress(NotKnownError):
            shapes = rule and rule(Call(operation.op, operation.attributes(opset), inputs, unknown))
        if not shapes and record_of(operation.op).result_type:
            return element_types(operation, opset, inputs)
        if not shapes:
            _check_fit(operation, opset, inputs, has_rule=rule is not None)
            return _ask_with_sizes(operation, opset, inputs)
        try:
            kinds = element_types(operation, opset, inputs)
        except onnx.shape_inference.InferenceError:  # some operators insist on a shape
            kinds = without_guards(lambda: _ask_specialized(operation, opset, inputs))
        return [TensorType(kind.dtype, tuple(shapes[min(p, len(shapes) - 1)])) for p, kind in enumerate(kinds)]
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, IndexError) as error:
        given = ", ".join(str(known.type) for known in inputs if known)
        raise operation.error(f"it cannot take {given}. {gist(error)}") from error


def _check_fit(operation: Operation, opset: int, inputs: Inputs, *, has_rule: bool) -> None:
    """Raises onnx's error for sizes that vary, with guards under which the same error comes at other sizes.

    A rule that gives up has recorded why. Without a rule, nothing is known beyond these very sizes.
    """
    if not any(_has_varying_value(known) or any(map(varies, known.type.shape or ())) for known in inputs if known):
        return
    try:
        without_guards(lambda: _ask_specialized(operation, opset, inputs))
    except onnx.shape_inference.InferenceError:
        for known in filter(None, () if has_rule else inputs):
            specialize_known(known)
        raise


def element_types(operation: Operation, opset: int, inputs: Inputs) -> list[TensorType]:
    if dtype := record_of(operation.op).result_type:
        return [TensorType(dtype, None)] * len(operation.outputs)
    kinds = tuple(known and (known.type.dtype, known.type.container) for known in inputs)
    key = operation.op, fingerprint(operation.attrs), kinds, tuple(map(bool, operation.outputs))
    bare = [kind and Known(TensorType(kind[0], None, kind[1])) for kind in kinds]
    return list(_element_types(Question(key, operation, opset, bare)))


@lru_cache(4096)
def _element_types(question: Question) -> tuple[TensorType, ...]:
    return tuple(_ask_onnx(question.operation, question.opset, question.inputs))


def specialize_known(known: Known) -> Known:
    """Replaces each varying size by its present value, which it guards."""
    if _has_varying_value(known):
        assert known.sizes is not None
        return Known.of(np.array([*map(specialized, known.sizes.flat)], known.type.dtype).reshape(known.sizes.shape))
    return _with_dims(known, specialized)


def _has_varying_value(known: Known) -> bool:
    return known.value is None and known.sizes is not None and any(map(varies, known.sizes.flat))


def _with_dims(known: Known, change: Callable[[Dimension], Dimension]) -> Known:
    shape = known.type.shape
    if shape is None or not any(map(varies, shape)):
        return known
    return Known(replace(known.type, shape=tuple(map(change, shape))))


def _ask_with_sizes(operation: Operation, opset: int, inputs: Inputs) -> list[TensorType]:
    """Asks onnx about inputs with varying sizes.

    onnx checks the size hints, and follows each varying size by a name. Where it loses one, all are specialized.
    """
    structural = record_of(operation.op).structural
    inputs = [known and (specialize_known(known) if p in structural else known) for p, known in enumerate(inputs)]
    dims = [(p, dim) for p, known in enumerate(inputs) if known for dim in known.type.shape or ()]
    if not any(varies(dim) for _, dim in dims):
        return _ask_onnx(operation, opset, inputs)
    at_hints = _ask_onnx(operation, opset, [known and _with_dims(known, size_hint) for known in inputs])
    # The inputs go on fitting each other as long as what is equal among them stays so.
    for (first, a), (second, b) in itertools.combinations([*dims, (-1, 0), (-1, 1)], 2):
        if first != second and size_hint(a) == size_hint(b):
            bool(a == b)  # records the guard
    sizes = {str(identity(dim)): dim for _, dim in dims if varies(dim)}
    named = [known and _with_dims(known, lambda dim: str(identity(dim)) if varies(dim) else dim) for known in inputs]
    kinds = [
        replace(kind, shape=kind.shape and tuple(sizes.get(dim) if isinstance(dim, str) else dim for dim in kind.shape))
        for kind in _ask_onnx(operation, opset, named)
    ]
    if without_guards(lambda: kinds == at_hints):
        return kinds
    return _ask_specialized(operation, opset, inputs)


def _ask_specialized(operation: Operation, opset: int, inputs: Inputs) -> list[TensorType]:
    return _ask_onnx(operation, opset, [known and specialize_known(known) for known in inputs])


def _ask_onnx(operation: Operation, opset: int, inputs: Inputs) -> list[TensorType]:
    if _schema(operation.op, opset) is None or not _are_typed(inputs):
        return [UNKNOWN] * len(operation.outputs)
    structural = record_of(operation.op).structural or (() if operation.op in OPERATORS else range(len(inputs)))
    told = [known and _told(operation.op, p, known, p in structural) for p, known in enumerate(inputs)]
    if operation.op == "SplitToSequence" and any(told[1:]) and not operation.attrs.get("keepdims", 1):
        told[0] = told[0] and Known(replace(told[0].type, shape=None))  # the parts' size decides their rank
    described = tuple(known and (known.type, fingerprint(known.value)) for known in told)
    key = operation.op, fingerprint(operation.attrs), described, tuple(map(bool, operation.outputs))
    return list(_answer(Question(key, operation, opset, told)))


def _are_typed(inputs: Inputs) -> bool:
    return all(known.type.dtype is not None or known.type.container for known in inputs if known)


def _schema(op: str, opset: int) -> onnx.defs.OpSchema | None:
    """Finds an operator's schema, also in the few other domains that onnx knows, such as ai.onnx.ml."""
    domain, op_type = split_op(op)
    return onnx.defs.get_schema(op_type, domain) if domain and onnx.defs.has(op_type, domain) else schema_of(op, opset)


def _told(op: str, position: int, known: Known, reads_value: bool) -> Known:
    if not reads_value or known.value is None or known.value.size > SMALL_TENSOR:
        return Known(known.type)
    return Known.of(_strict_form(op, position, known.value))


@lru_cache(4096)
def _answer(question: Question) -> tuple[TensorType, ...]:
    inputs = {str(position): known for position, known in enumerate(question.inputs) if known}
    names = [str(position) if known else "" for position, known in enumerate(question.inputs)]
    outputs = [name and f"output {position}" for position, name in enumerate(question.operation.outputs)]
    schema = _schema(question.operation.op, question.opset)
    assert schema is not None
    inferred = onnx.shape_inference.infer_node_outputs(
        schema,
        replace(question.operation, inputs=names, outputs=outputs).to_proto(question.opset),
        {name: known.type.to_proto() for name, known in inputs.items()},
        {name: onnx.numpy_helper.from_array(known.value) for name, known in inputs.items() if known.value is not None},
        opset_imports=[
            onnx.helper.make_opsetid(*entry)
            for entry in {schema.domain: schema.since_version, "": question.opset}.items()
        ],
    )
    return tuple(TensorType.from_proto(inferred[name]) if name in inferred else UNKNOWN for name in outputs)


def _strict_form(op: str, position: int, value: Array) -> Array:
    """Normalizes the forms of an input that exporters write and engines run, but that the onnx package rejects."""
    if value.size == 1 and (op == "Range" or (op.startswith("Cum") and position == 1)):
        return value.reshape(())
    return value.astype(np.int64) if (op, position) == ("Pad", 3) else value


def evaluate(operation: Operation, opset: int, inputs: Inputs) -> dict[str, Array]:
    """Computes the outputs on the host, by name. It is only for weights and shapes, never for the user's data."""
    record = record_of(operation.op)
    kinds = output_types(operation, opset, inputs)
    types = [*(known.type for known in inputs if known), *kinds]
    suits_numpy = all(kind.dtype is None or kind.dtype.name in STORABLE_TYPES for kind in types)
    try:
        with np.errstate(all="ignore"):
            results: Any = None
            if record.evaluate and (suits_numpy or record.takes_any_type):
                with contextlib.suppress(NotKnownError):
                    results = record.evaluate(Call(operation.op, operation.attributes(opset), inputs, kinds))
            results = _by_reference(operation, opset, inputs) if results is None else results
            listed = results if isinstance(results, list) else [results]
            arrays = [np.asarray(result, kind.dtype) for result, kind in zip(listed, kinds, strict=False)]
    except MemoryError:
        raise
    except Exception as error:  # whatever NumPy raises, in a rule or in the reference
        raise operation.error(f"its constant inputs cannot be evaluated: {gist(error.__cause__ or error)}") from error
    for name, array, kind in zip(operation.outputs, arrays, kinds, strict=False):
        if name and static_shape(kind.shape) not in (None, array.shape):
            raise operation.error(f"its constant inputs give {TensorType.of(array)}, and ONNX's rules {kind}.")
    return {name: array for name, array in zip(operation.outputs, arrays, strict=False) if name}


def _by_reference(operation: Operation, opset: int, inputs: Inputs) -> list[Array]:
    """Evaluates with onnx.reference.

    It serves the operators and types that no kernel takes, so nothing can disagree.
    """
    from onnx.reference import ReferenceEvaluator  # slow to import, and few models need it

    values = {  # CastLike's second input may be known by its type alone
        name: np.zeros((), known.type.dtype)
        if known.value is None
        else _strict_form(operation.op, position, known.value)
        for position, (name, known) in enumerate(zip(operation.inputs, inputs, strict=True))
        if known
    }
    outputs = [name or f"\0{position}" for position, name in enumerate(operation.outputs)]
    graph = onnx.helper.make_graph(
        [replace(operation, outputs=outputs).to_proto(opset)],
        "operation",
        [onnx.helper.make_value_info(name, TensorType.of(value).to_proto()) for name, value in values.items()],
        list(map(onnx.helper.make_empty_tensor_value_info, outputs)),
    )
    results: Any = ReferenceEvaluator(graph, opsets={"": opset}).run(None, values)
    return list(results)
