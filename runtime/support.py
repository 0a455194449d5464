"""Refuses, before anything is written or run, a model that the runtime cannot run."""

from collections import defaultdict

import onnx_graphsurgeon as gs

from netconv.kernels.formula import VALUE_TYPES
from netconv.model.errors import UnsupportedError, abridged
from netconv.model.graph import Model
from netconv.model.operators import RANDOM_OPERATORS, SHAPE_READERS, schema_of
from netconv.model.types import STORABLE_TYPES
from netconv.runtime.lowering.table import LOWERINGS


def check_support(model: Model) -> None:
    """Raises one error that lists every unsupported operator and type."""
    layers_by_problem: dict[str, list[str]] = defaultdict(list)
    data = {tensor.name for tensor in model.graph.inputs}
    for node in model.graph.nodes:
        reads_data = node.op not in SHAPE_READERS and any(tensor.name in data for tensor in node.inputs)
        on_device = reads_data or node.op in RANDOM_OPERATORS
        if on_device:
            data.update(tensor.name for tensor in node.outputs if tensor.name)
        if problem := _problem(model, node, on_device):
            layers_by_problem[problem].append(node.name)
    if layers_by_problem:
        lines = [f"  {problem}: {abridged(map(repr, names))}" for problem, names in layers_by_problem.items()]
        raise UnsupportedError(
            "\n".join(["netconv cannot run these layers:", *lines, "To cut the model before them, use --outputs."])
        )


def _problem(model: Model, node: gs.Node, on_device: bool) -> str | None:
    """Layers that read only weights and shapes are evaluated on the host, and need no kernel."""
    if schema_of(node.op, model.opset) is None or (on_device and node.op not in LOWERINGS):
        return str(node.op)
    for tensor in node.inputs + node.outputs:
        allowed = VALUE_TYPES if on_device else STORABLE_TYPES if isinstance(tensor, gs.Constant) else None
        if allowed is not None and tensor.dtype is not None and tensor.dtype.name not in allowed:
            return f"{node.op} on {'strings' if tensor.dtype.kind == 'O' else tensor.dtype}"
    return None
