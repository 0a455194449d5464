"""`OrtValue`. A tensor on the host is ONNX Runtime's own, and one on any other device is netconv's."""
# mypy: allow-subclassing-any

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnxruntime.capi import onnxruntime_inference_collection as original

from netconv.base.arrays import Array, DType
from netconv.onnxruntime.element_types import NUMBERS, TYPE_STRINGS, dtype_of
from netconv.onnxruntime.errors import BindingError, InvalidArgument
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.values import Value

# OpenCL has no addresses, so `data_ptr` gives a number that stands for the value.
_HANDLES: "WeakValueDictionary[int, DeviceValue]" = WeakValueDictionary()
_NEXT_HANDLE = itertools.count(1)


def is_host(device_type: str) -> bool:
    """Any other name stands for the session's OpenCL device, so that a program may go on saying "cuda"."""
    return device_type.lower() == "cpu"


class OrtValue(original.OrtValue):
    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Any:
        if not is_host(device_type):
            return DeviceValue(_copy_of(numpy_obj), None, device_type)
        return super().ortvalue_from_numpy(numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", *others: Any, **keywords: Any
    ) -> Any:
        if is_host(device_type):
            return super().ortvalue_from_shape_and_type(shape, element_type, device_type, *others, **keywords)
        return DeviceValue(Value.of(np.zeros(shape, dtype_of(element_type))), None, device_type)

    def update_inplace(self, data: Any) -> None:
        super().update_inplace(data.numpy() if isinstance(data, DeviceValue) else data)


class DeviceValue(OrtValue):
    """A tensor on an OpenCL device. One that was made from an array goes there when a session first takes it."""

    def __init__(self, value: Value, device: Device | None, device_type: str) -> None:
        self.contents = value, device  # replaced as a pair, so that another thread never sees half a change
        self._device_type = device_type.lower()
        self._handle = next(_NEXT_HANDLE)
        _HANDLES[self._handle] = self

    def on(self, device: Device) -> Value:
        value, own = self.contents
        if own is not device:
            with translate_cl_errors("copying a value to the device"):
                value = Value(value.dtype, value.shape, place=(device.allocate(value.nbytes, self.numpy()), 0))
            self.contents = value, device
        return value

    def numpy(self) -> Array:
        value, device = self.contents
        if device is None:
            return np.array(value.array)
        with translate_cl_errors("copying a value from the device"):
            return Copier(device, allows_zero_copy=False).new_array(value)

    def update_inplace(self, data: Any) -> None:
        contents = data.contents if isinstance(data, DeviceValue) else (_copy_of(host_array(data)), None)
        check_fits(contents[0], self.contents[0], "update_inplace")
        self.contents = contents

    def data_ptr(self) -> int:
        return self._handle

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self.contents[0].shape)

    def data_type(self) -> str:
        return TYPE_STRINGS[self.contents[0].dtype]

    def element_type(self) -> int:
        return NUMBERS[self.contents[0].dtype]

    def tensor_size_in_bytes(self) -> int:
        return self.contents[0].nbytes

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __dlpack__(self, **keywords: Any) -> Any:
        raise BindingError("A value on an OpenCL device cannot be shared through DLPack. Copy it with numpy().")

    __dlpack_device__ = __dlpack__


class ContainerValue(OrtValue):
    """A sequence or an empty optional that a run has returned. It can be given to another run."""

    def __init__(self, contents: list[Array] | None, type_string: str) -> None:
        self.contents, self._type_string = contents, type_string

    def numpy(self) -> Array:
        raise BindingError(f"A {self._type_string} makes no array.")

    def device_name(self) -> str:
        return "cpu"

    def data_type(self) -> str:
        return self._type_string

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return False

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return self.has_value()


def _copy_of(array: Array) -> Value:
    return Value.from_caller(np.array(array, dtype_of(array.dtype), order="C"))


def as_ort_value(output: Any, type_string: str) -> Any:
    if isinstance(output, original.OrtValue):
        return output
    if not isinstance(output, np.ndarray):
        return ContainerValue(output, type_string)
    # The value must own its memory, since what its `numpy()` returns would not keep an array alive.
    value = OrtValue.ortvalue_from_shape_and_type(output.shape, NUMBERS[dtype_of(output.dtype)])
    np.copyto(host_array(value), output)
    return value


def host_array(value: Any) -> Any:
    """Returns what an OrtValue holds, which for a tensor on the host is its own memory. All else stays as it is."""
    if not isinstance(value, original.OrtValue):
        return value
    if isinstance(value, ContainerValue):
        return value.contents
    if isinstance(value, DeviceValue):
        return value.numpy()
    if not value.is_tensor() or not is_host(value.device_name()):
        raise InvalidArgument(f"netconv cannot read ONNX Runtime's {value.data_type()} on {value.device_name()}.")
    return array_at(value.data_ptr(), dtype_of(value.element_type()), value.shape())


def array_at(address: int, dtype: DType, shape: Sequence[int]) -> Array:
    """The caller keeps that memory alive."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise BindingError("buffer_ptr is 0, but its shape has elements.")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


def value_at(handle: int, dtype: DType, shape: Sequence[int]) -> DeviceValue:
    if (found := _HANDLES.get(handle)) is None:
        raise BindingError(
            "On a device, buffer_ptr must come from the data_ptr() of a netconv.onnxruntime.OrtValue that still "
            "exists. OpenCL cannot use another library's memory, so bind a copy on the CPU."
        )
    check_fits(Value(dtype, tuple(shape)), found.contents[0], "buffer_ptr")
    return found


def check_fits(given: Array | Value, target: Array | Value, subject: str) -> None:
    if (given.dtype, given.shape) != (target.dtype, target.shape):
        raise BindingError(
            f"{subject}: {given.dtype}{list(given.shape)} does not fit a value that is "
            f"{target.dtype}{list(target.shape)}."
        )
