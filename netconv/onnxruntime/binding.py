"""`IOBinding`: the inputs of a run, and the places for its outputs."""
# mypy: allow-subclassing-any

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnxruntime.capi import onnxruntime_inference_collection as original

from netconv.base.errors import suggestion
from netconv.onnxruntime.element_types import dtype_of
from netconv.onnxruntime.errors import BindingError, InvalidOption
from netconv.onnxruntime.values import DeviceValue, array_at, as_ort_value, check_fits, host_array, is_host, value_at

# Takes the outputs' names, the inputs, and the device type of each output that is to stay on the device.
Run = Callable[[Sequence[str], Mapping[str, Any], Mapping[str, str]], list[Any]]


class IOBinding(original.IOBinding):
    """Bound memory is read and written by each run, so it must live as long as it is bound."""

    def __new__(cls, session: Any) -> Any:
        """A session that is ONNX Runtime's own gets its own binding."""
        return original.IOBinding(session) if type(session) is original.InferenceSession else super().__new__(cls)

    def __init__(self, session: Any) -> None:
        self._input_names = [each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._output_types = {each.name: each.type for each in session.get_outputs()}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # an array or an OrtValue to fill, or the device type of a new value
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, _memory(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        if name not in self._input_names:
            raise BindingError(f"There is no input {name!r}.{suggestion(str(name), self._input_names)}")
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, device_type)
        elif element_type is None or shape is None:
            raise InvalidOption("bind_output takes buffer_ptr only with element_type and shape.")
        else:
            self.bind_ortvalue_output(name, _memory(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        if name not in self._output_types:
            raise BindingError(f"There is no output {name!r}.{suggestion(str(name), self._output_types)}")
        self._outputs[name] = ortvalue
        self._results.pop(name, None)

    def run_with(self, run: Run) -> None:
        if not self._outputs:
            raise BindingError("No output is bound. Call bind_output first.")
        wanted = {
            name: each.device_name() if isinstance(each, DeviceValue) else each for name, each in self._outputs.items()
        }
        device_types = {name: each for name, each in wanted.items() if isinstance(each, str) and not is_host(each)}
        outputs = run(list(self._outputs), self._inputs, device_types)
        results = {}
        for (name, target), output in zip(self._outputs.items(), outputs, strict=True):
            if isinstance(target, DeviceValue):
                target.update_inplace(output)
            elif not isinstance(target, str):
                memory = host_array(target)
                check_fits(output, memory, f"The output {name!r}")
                np.copyto(memory, output)
            results[name] = output if isinstance(target, str) else target
        self._results = results

    def get_outputs(self) -> list[Any]:
        return [as_ort_value(self._result(name), self._output_types[name]) for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[Any]:
        arrays = (host_array(self._result(name)) for name in self._outputs)
        return [None if array is None else array.copy() for array in arrays]

    def _result(self, name: str) -> Any:
        if isinstance(result := self._results.get(name, self._outputs[name]), str):
            raise BindingError(f"The output {name!r} has no value yet. Call run_with_iobinding first.")
        return result

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for, since every copy and run has ended when its call returns."""

    synchronize_outputs = synchronize_inputs

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}


def _memory(device_type: str, element_type: Any, shape: Sequence[int], pointer: int) -> Any:
    find = array_at if is_host(device_type) else value_at
    return find(pointer, dtype_of(element_type), [int(size) for size in shape])
