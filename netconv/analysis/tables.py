"""Finds embedding tables, and the places where a product shares one."""

from collections import defaultdict

from netconv.ir.graph import Model
from netconv.ir.node import Constant


def embedding_tables(model: Model) -> set[str]:
    """The constant matrices that a Gather takes rows of."""
    matrices = {t.name for t in model.tensors() if isinstance(t, Constant) and len(t.shape) == 2}
    return matrices & {op.inputs[0] for op in model.operations() if op.op == "Gather" and not op.attrs.get("axis")}


def tied_transposes(model: Model) -> set[str]:
    """Transposed tables that only products read. They stay views, where any other would be evaluated and stored."""
    tables = embedding_tables(model)
    if not tables:
        return set()
    readers = defaultdict(set)
    for operation in model.operations():
        for name in operation.inputs:
            readers[name].add(operation.op)
    transposed = (op.outputs[0] for op in model.operations() if op.op == "Transpose" and op.inputs[0] in tables)
    return {name for name in transposed if readers[name] <= {"Gemm", "MatMul"}}
