"""Finds embedding tables, and the places where a product shares one."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from netconv.ir.graph import Model
from netconv.ir.node import Constant
from netconv.ir.ops.quantization import DEQUANTIZE

_PRODUCTS = {"Gemm", "MatMul"}


@dataclass(frozen=True)
class Tables:
    """What the compiler needs to know of a model's embedding tables, by the names of tensors."""

    looked_up: Collection[str]  # the tables that a Gather reads as they lie
    multiplied: Collection[str]  # the quantized tables that a product reads too
    transposed: Collection[str]  # transposes of quantized tables, their scales and their zero points, which stay views

    @classmethod
    def of(cls, model: Model) -> Self:
        operations = list(model.operations())
        dequantized = {op.outputs[0]: op.inputs for op in operations if op.op == DEQUANTIZE}
        quantized = [dequantized.get(op.inputs[0], ()) for op in operations if op.op == "Gather"]
        parts = {name for inputs in quantized for name in inputs} & _matrices(model)
        transposes = {
            op.outputs[0]: op.inputs[0]
            for op in operations
            if op.op == "Transpose" and op.inputs[0] in parts and list(op.attrs.get("perm") or (1, 0)) == [1, 0]
        }
        factors = (
            dequantized[op.inputs[1]][0] for op in operations if op.op in _PRODUCTS and op.inputs[1] in dequantized
        )
        return cls(embedding_tables(model), parts & {transposes.get(name, name) for name in factors}, transposes.keys())


def _matrices(model: Model) -> set[str]:
    return {tensor.name for tensor in model.tensors() if isinstance(tensor, Constant) and len(tensor.shape) == 2}


def embedding_tables(model: Model) -> set[str]:
    """The constant matrices that a Gather takes rows of."""
    gathers = (op for op in model.operations() if op.op == "Gather" and not op.attrs.get("axis"))
    return _matrices(model) & {op.inputs[0] for op in gathers}


def tied_transposes(model: Model) -> set[str]:
    """Transposed tables that only products read. They stay views, where any other would be evaluated and stored."""
    tables = embedding_tables(model)
    if not tables:
        return set()
    readers = _readers(model)
    transposed = (op.outputs[0] for op in model.operations() if op.op == "Transpose" and op.inputs[0] in tables)
    return {name for name in transposed if readers[name] <= _PRODUCTS}


def untied_tables(model: Model) -> set[str]:
    """The tables that nothing but a Gather reads, so that a run needs only some of their rows."""
    tables = embedding_tables(model)
    readers = _readers(model) if tables else {}
    return {name for name in tables if readers[name] <= {"Gather", "If", "Loop"}}  # which list what their bodies read


def _readers(model: Model) -> dict[str, set[str]]:
    """The operators that read each tensor."""
    readers = defaultdict(set)
    for operation in model.operations():
        for name in operation.inputs:
            readers[name].add(operation.op)
    return readers
