"""References whose long sums are made in float64, for when the usual reference may itself be inexact.

Each layer's result is still rounded to float32. A model may rely on that, as when it adds and subtracts a large
number to round a value.
"""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from netconv.base.errors import NetconvError
from netconv.ir.assembly import execution_order
from netconv.ir.types import FLOAT32, FLOAT64, Array, TensorType
from netconv.peers.onnx_edits import names_read, relax
from netconv.peers.onnx_runtime import evaluator_runner, isolated_runner
from netconv.peers.runner import Runner

_SUMMING = ("Reduce", "Pool", "Normalization", "Softmax", "CumSum", "MatMul", "Gemm", "Einsum", "Conv")  # in the name
# onnx.reference slides windows slowly, and float32 sums shorter ones well.
_LONG_WINDOW = 1 << 14


def exact_onnx_runner(proto: onnx.ModelProto, folder: Path) -> Runner:
    """A runner that runs one node at a time, so that it can widen the long sums. It changes `proto`."""
    relax(proto)
    onnx.load_external_data_for_model(proto, str(folder))
    nodes = proto.graph.node
    order = execution_order([(node.op_type, names_read(node), node.output) for node in nodes])

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer} | dict(inputs)
        for node in map(nodes.__getitem__, order):
            given = {name: values[name] for name in names_read(node) if name in values}
            values.update(zip(filter(None, node.output), _run_node(proto, node, given, folder), strict=True))
        return [values[info.name] for info in proto.graph.output]

    return run


def _run_node(proto: onnx.ModelProto, node: onnx.NodeProto, given: Mapping[str, Array], folder: Path) -> list[Array]:
    def alone(inputs: Mapping[str, Array]) -> onnx.ModelProto:
        infos = [onnx.helper.make_value_info(name, TensorType.of(array).to_proto()) for name, array in inputs.items()]
        graph = onnx.helper.make_graph([node], "node", infos, [onnx.ValueInfoProto(name=n) for n in node.output if n])
        return onnx.helper.make_model(
            graph, opset_imports=proto.opset_import, functions=proto.functions, ir_version=proto.ir_version
        )

    if _sums_long(node, given):
        wide = {name: array.astype(FLOAT64) if array.dtype == FLOAT32 else array for name, array in given.items()}
        for engine in (isolated_runner, evaluator_runner):
            with contextlib.suppress(NetconvError):
                outputs = engine(alone(wide), folder)(wide)
                return [array.astype(FLOAT32) if array.dtype == FLOAT64 else array for array in outputs]
    return isolated_runner(alone(given), folder)(given)


def _sums_long(node: onnx.NodeProto, given: Mapping[str, Array]) -> bool:
    types = {array.dtype for array in given.values()}
    if FLOAT32 not in types or FLOAT64 in types or not any(word in node.op_type for word in _SUMMING):
        return False
    if node.op_type.startswith("Conv"):
        return math.prod(given[node.input[1]].shape[1:]) >= _LONG_WINDOW
    windows = [math.prod(attribute.ints) for attribute in node.attribute if attribute.name == "kernel_shape"]
    return node.op_type not in ("BatchNormalization", "MaxPool") and min(windows, default=np.inf) >= _LONG_WINDOW


def exact_torch_runner(run: Runner) -> Runner:
    """Wraps a PyTorch runner, so that each float32 operator computes in float64."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map_only

    def recast(values: Any, old: Any, new: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, values)

    class Widening(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            given = args, kwargs or {}
            dtypes = {leaf.dtype if isinstance(leaf, torch.Tensor) else None for leaf in tree_leaves(given)}
            names_a_type = any(isinstance(leaf, torch.dtype) for leaf in tree_leaves(given))
            if operator.is_view or operator._schema.is_mutable or names_a_type or torch.float64 in dtypes:
                return operator(*given[0], **given[1])
            wide, keywords = recast(given, torch.float32, torch.float64)
            return recast(operator(*wide, **keywords), torch.float64, torch.float32)

    def widened(inputs: Mapping[str, Array]) -> list[Array]:
        with Widening():
            return run(inputs)

    return widened
