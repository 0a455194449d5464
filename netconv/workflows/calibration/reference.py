"""Runs the float model in ONNX Runtime.

Its values are the same on every device, so a conversion needs no OpenCL driver and compiles no kernel for them.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from netconv.base.errors import NetconvError
from netconv.data.folders import Batch, batch_size
from netconv.formats.onnx.message import to_onnx
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.onnx_runtime import sharing_runner
from netconv.peers.runner import Runner

_TRIED_ITEMS = 4


def float_graph(model: Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Returns the model's message, and the large constants that it takes as inputs."""
    proto, constants = to_onnx(model, weights=False, opset=model.opset), model.constants()
    return proto, {info.name: constants[info.name] for info in proto.graph.input if info.name in constants}


def runner_of(proto: onnx.ModelProto, weights: Mapping[str, Array], outputs: Sequence[str] = ()) -> Runner:
    """Returns a runner that gives these float tensors, or else the outputs. It changes `proto`.

    Matrices are fed with each run, so that a model of any size is never copied. Filters run faster as constants.
    """
    filters = {name for name, values in weights.items() if values.ndim > 2}
    graph = proto.graph
    inputs = [info for info in graph.input if info.name not in filters]
    del graph.input[:]
    graph.input.extend(inputs)
    graph.initializer.extend(onnx.numpy_helper.from_array(weights[name], name) for name in sorted(filters))
    if outputs:
        del graph.output[:]
    graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs)
    run = sharing_runner(proto)
    return lambda given: run({**weights, **given})


def has_separate_items(model: Model, batch: Batch) -> bool:
    """Tells whether the first axis is a batch, and not time or a graph's nodes: no item's result depends on another."""
    fixed = (model.graph.inputs[0].shape or [None])[0]
    items = np.arange(fixed if isinstance(fixed, int) else _TRIED_ITEMS) % max(batch_size(batch), 1)
    run = runner_of(*float_graph(model))
    try:
        together, reversed_order = (
            run({name: a[order] for name, a in batch.items()}) for order in (items, items[::-1])
        )
        alone = run({name: array[np.zeros_like(items)] for name, array in batch.items()})
    except (NetconvError, IndexError):
        return False
    return all(
        own.shape[:1] == items.shape and _is_close(other[::-1], own) and _is_close(first[:1], own[:1])
        for own, other, first in zip(together, reversed_order, alone, strict=True)
    )


def _is_close(found: Array, expected: Array) -> bool:
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(found, expected, rtol=0, atol=1e-3 * float(largest), equal_nan=True)
