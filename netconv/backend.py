"""netconv as a standard ONNX backend, which `onnx.backend.test.BackendTest(netconv.backend)` can drive."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from netconv.api.session import Session
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError, UnsupportedError
from netconv.base.given_inputs import without_tensors
from netconv.ir.types import TensorType
from netconv.runtime.compiler.support import why_it_cannot_run
from netconv.runtime.device.devices import list_devices
from netconv.workflows.conversion.workflow import opened

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self._session = session

    @checked_call()
    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs in order or by name. The result gives the outputs in both ways."""
        names = [port.name for port in self._session.inputs]
        if isinstance(inputs, list | tuple):
            if len(inputs) != len(names):
                raise NetconvError(f"The model takes {len(names)} inputs, {names}, and not {len(inputs)}.")
            inputs = dict(zip(names, map(_unpacked, inputs), strict=True))
        outputs = self._session.run(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


def _unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unpacked, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _device_number(device: str) -> int | None:
    """ONNX knows only "CPU" and "CUDA", with a number after a colon. Here the second stands for any GPU."""
    name, _, number = device.upper().partition(":")
    kind = {"CPU": "cpu", "CUDA": "gpu"}.get(name)
    found = [each.index for each in list_devices() if each.kind == kind]
    return {str(place): index for place, index in enumerate(found)}.get(number or "0")


@checked_call()
def supports_device(device: str) -> bool:
    """Returns whether there is an OpenCL device for "CPU", or for "CUDA", which stands for any GPU."""
    return _device_number(device) is not None


@checked_call(model=Any)
def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Returns whether the device exists and netconv can run the model."""
    try:
        return supports_device(device) and why_it_cannot_run(opened(model)) is None
    except UnsupportedError:
        return False


@checked_call(model=Any)
def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """Converts a model, and returns an object whose `run` takes the inputs in order or by name.

    The options are those of `Session`. Tolerances, which ONNX's test runner passes along, are ignored.
    """
    if (number := _device_number(device)) is None:
        raise NetconvError(f'No OpenCL device stands for {device!r}. Give "CPU", or "CUDA" for a GPU.')
    options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    return _Prepared(Session(model, device=number, **options))


@checked_call(model=Any)
def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Prepares a model and runs it once. The result gives the outputs in order and by name."""
    return prepare(model, device, **options).run(inputs)


@checked_call()
def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs a single node. The outputs' types are inferred, so `outputs_info` is not needed."""
    names = [name for name in node.input if name]
    if len(inputs) != len(names) and not isinstance(inputs, Mapping):
        raise NetconvError(f"The node takes {len(names)} inputs, {names}, and not {len(inputs)}.")
    named = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
    arrays = {name: without_tensors(_unpacked(value)) for name, value in named.items()}
    if wrong := [name for name, value in arrays.items() if not isinstance(value, np.ndarray | np.generic)]:
        raise NetconvError(f"The node's input {wrong[0]!r} must be an array.")
    given = [onnx.helper.make_value_info(name, TensorType.of(array).to_proto()) for name, array in arrays.items()]
    graph = onnx.helper.make_graph([node], "node", given, [onnx.ValueInfoProto(name=n) for n in node.output if n])
    opsets = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(*pair) for pair in opsets.items()])
    return run_model(model, arrays, device, **options)
