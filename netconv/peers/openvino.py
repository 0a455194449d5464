"""OpenVINO on the CPU, in float32."""

import sys
from collections.abc import Mapping
from typing import Any

import onnx

from netconv.base.cores import usable_cores
from netconv.base.errors import NetconvError, gist
from netconv.ir.types import Array, Shape
from netconv.peers.runner import Runner


def openvino_runner(proto: onnx.ModelProto, shapes: Mapping[str, Shape]) -> Runner:
    """Compiles the model for OpenVINO. The given shapes are fixed, since that is fastest."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)  # keeps the import from sending telemetry
    import openvino

    # By default, it computes in bfloat16 where the processor can.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": usable_cores(),
    }
    try:
        core = openvino.Core()
        model = core.read_model(proto.SerializeToString())
        if shapes:
            model.reshape({name: list(shape) for name, shape in shapes.items()})
        request = core.compile_model(model, "CPU", settings).create_infer_request()
    except RuntimeError as error:
        raise NetconvError(f"OpenVINO refuses the model: {gist(error)}") from error

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        return list(request.infer(dict(inputs), share_inputs=True).values())

    return run
