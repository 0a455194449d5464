"""`InferenceSession`. It derives from ONNX Runtime's, whose methods describe the model, and run it in a fallback."""
# mypy: allow-subclassing-any

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection as original

from netconv.base.errors import DeviceError, NetconvError, UnsupportedError
from netconv.onnxruntime.binding import IOBinding
from netconv.onnxruntime.errors import translated
from netconv.onnxruntime.model import OpenModel
from netconv.onnxruntime.providers import CPU, NETCONV, Providers, split_providers
from netconv.onnxruntime.session_options import check_run_options
from netconv.onnxruntime.values import ContainerValue, DeviceValue, OrtValue, as_ort_value, host_array

log = logging.getLogger(__name__)

_FALLING_BACK = threading.Lock()


class _NoNativeSession:
    """Stands where ONNX Runtime's methods look for its C++ session."""

    get_profiling_start_time_ns = 0

    def get_tuning_results(self) -> list[Any]:
        return []

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """They are hints to ONNX Runtime's providers."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"netconv runs this session, and has nothing in the place of ONNX Runtime's {name}.")


class InferenceSession(original.InferenceSession):
    """Runs an ONNX model on an OpenCL device, whichever providers are named. Any number of threads may call it."""

    # `install` makes this class the base of other libraries' subclasses, so its names must not collide with theirs.
    _netconv: OpenModel | None = None  # None while ONNX Runtime runs the model

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"A model is a path or bytes, and not this {type(path_or_bytes).__name__}.")
        original.Session.__init__(self)
        source = os.fspath(path_or_bytes)
        self._model_path: str | None = source if isinstance(source, str) else None
        self._model_bytes: bytes | None = source if isinstance(source, bytes) else None
        self._sess_options = sess_options or onnxruntime.SessionOptions()
        self.__open(providers, provider_options)

    def __open(self, providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None) -> None:
        options, self.__other_providers = split_providers(providers, provider_options)
        self.__may_fall_back = options.fallback
        source, session_options = self._model_path or self._model_bytes or b"", self._sess_options
        try:
            model = OpenModel(source, session_options, options)
        except NetconvError as error:
            if not options.fallback:
                raise translated(error) from None
            self.__fall_back(error, source)
            return
        if session_options.optimized_model_filepath:  # ONNX Runtime writes that file as it opens the model
            original.InferenceSession(source, session_options, [CPU])
        if session_options.enable_profiling:
            log.warning("netconv writes no profile for SessionOptions.enable_profiling. Use `netconv bench --profile`.")
        interface = model.interface
        self._inputs_meta, self._outputs_meta = list(interface.inputs), list(interface.outputs)
        self._overridable_initializers, self._model_meta = list(interface.initializers), interface.metadata
        self._providers = [NETCONV, CPU]
        self._provider_options = {NETCONV: options.as_text(), CPU: {}}
        host = onnxruntime.OrtMemoryInfo(
            "Cpu", onnxruntime.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
        )
        self._input_meminfos, self._output_meminfos = [host] * len(interface.inputs), [host] * len(interface.outputs)
        self._input_epdevices = [None] * len(interface.inputs)
        self._sess = _NoNativeSession()
        self._netconv = model

    def __fall_back(self, error: NetconvError, source: str | bytes | os.PathLike[str]) -> None:
        given = self._model_path, self._model_bytes
        original.InferenceSession.__init__(self, source, self._sess_options, self.__other_providers or [(CPU, {})])
        self._model_path, self._model_bytes = given
        self._netconv = None
        log.warning(f"ONNX Runtime runs this model in netconv's place. {error}")

    def __run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], device_types: Mapping[str, str], run_options: Any
    ) -> list[Any]:
        names = list(names or [each.name for each in self._outputs_meta])  # an iterator can be read only once
        if model := self._netconv:
            try:
                if run_options is not None:
                    check_run_options(run_options)
                return model.run(names, feed, device_types)
            except NetconvError as error:
                # Some layers show only at real sizes that they cannot run.
                if not (self.__may_fall_back and isinstance(error, UnsupportedError | DeviceError)):
                    raise translated(error) from None
                with _FALLING_BACK:
                    if self._netconv:
                        model.files.read(partial(self.__fall_back, error))
        feed = {name: host_array(v) if isinstance(v, DeviceValue | ContainerValue) else v for name, v in feed.items()}
        return list(super().run(names, feed, run_options))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        return self.__run(output_names, input_feed, {}, run_options)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        types = {each.name: each.type for each in self._outputs_meta}
        names = list(output_names or types)
        outputs = self.__run(names, input_dict_ort_values, {}, run_options)
        return [as_ort_value(output, types[name]) for name, output in zip(names, outputs, strict=True)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        feed = dict(input_feed)

        def run() -> None:
            try:
                outputs, problem = self.__run(output_names, feed, {}, run_options), ""
            except Exception as error:  # only the callback can report it
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=run).start()

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> Any:
        return OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, IOBinding):
            iobinding.run_with(partial(self.__run, run_options=run_options))
        else:
            super().run_with_iobinding(iobinding, run_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        self.__open(providers, provider_options)

    def enable_fallback(self) -> None:
        self.__may_fall_back = True

    def disable_fallback(self) -> None:
        self.__may_fall_back = False
        super().disable_fallback()

    def end_profiling(self) -> str:
        return "" if self._netconv else str(super().end_profiling())
