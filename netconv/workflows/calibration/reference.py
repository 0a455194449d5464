"""Runs the float model in ONNX Runtime.

Its values are the same on every device, so a conversion needs no OpenCL driver and compiles no kernel for them.
"""

from collections.abc import Mapping, Sequence

import onnx

from netconv.formats.onnx.message import to_onnx
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.onnx_runtime import sharing_runner
from netconv.peers.runner import Runner


def float_graph(model: Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Returns the model's message, and the large constants that it takes as inputs."""
    proto, constants = to_onnx(model, weights=False, opset=model.opset), model.constants()
    return proto, {info.name: constants[info.name] for info in proto.graph.input if info.name in constants}


def runner_of(proto: onnx.ModelProto, weights: Mapping[str, Array], outputs: Sequence[str]) -> Runner:
    """Returns a runner that gives these float tensors. It changes `proto`.

    Matrices are fed with each run, so that a model of any size is never copied. Filters run faster as constants.
    """
    filters = {name for name, values in weights.items() if values.ndim > 2}
    graph = proto.graph
    inputs = [info for info in graph.input if info.name not in filters]
    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.initializer.extend(onnx.numpy_helper.from_array(weights[name], name) for name in sorted(filters))
    graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs)
    run = sharing_runner(proto)
    return lambda given: run({**weights, **given})
