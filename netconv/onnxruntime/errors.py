"""Errors that a program can catch as netconv's, or as the ones that ONNX Runtime raises in their place."""
# mypy: allow-subclassing-any

from onnxruntime.capi import onnxruntime_pybind11_state as original

from netconv.base.errors import DeviceError, NetconvError, UnsupportedError


class NoSuchFile(NetconvError, original.NoSuchFile):
    pass


class InvalidProtobuf(NetconvError, original.InvalidProtobuf):
    pass


class InvalidArgument(NetconvError, original.InvalidArgument):
    pass


class MissingInput(NetconvError, ValueError):
    pass


class BindingError(NetconvError, RuntimeError):
    pass


class InvalidOption(NetconvError, ValueError):
    pass


# ONNX Runtime's choice among the bases of the next three depends on the operator.
class Fail(NetconvError, original.Fail, original.InvalidArgument, original.InvalidGraph, original.RuntimeException):
    pass


class Unsupported(UnsupportedError, original.NotImplemented, original.InvalidGraph, original.Fail):
    pass


class DeviceFail(DeviceError, original.RuntimeException, original.Fail):
    pass


def translated(error: NetconvError) -> NetconvError:
    if type(error).__module__ == __name__:
        return error
    if isinstance(error, UnsupportedError):
        way_out = (
            "To let ONNX Runtime run such a model, call netconv.onnxruntime.install(fallback=True), or give "
            "providers=[('NetconvExecutionProvider', {'fallback': True})]."
        )
        return Unsupported(f"{error}\n{way_out}")
    return DeviceFail(str(error)) if isinstance(error, DeviceError) else Fail(str(error))
