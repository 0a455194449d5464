"""Puts netconv's classes in the place of ONNX Runtime's, for libraries that import them."""

import sys
from types import ModuleType
from typing import Any

from onnxruntime.capi import onnxruntime_inference_collection as original
from onnxruntime.capi import onnxruntime_pybind11_state as original_functions

from netconv.onnxruntime.binding import IOBinding
from netconv.onnxruntime.providers import get_available_providers, set_defaults
from netconv.onnxruntime.session import InferenceSession
from netconv.onnxruntime.values import OrtValue

_REPLACEMENTS = {
    "InferenceSession": (original.InferenceSession, InferenceSession),
    "IOBinding": (original.IOBinding, IOBinding),
    "OrtValue": (original.OrtValue, OrtValue),
    "get_available_providers": (original_functions.get_available_providers, get_available_providers),
}


def install(**options: Any) -> None:
    """Makes `onnxruntime.InferenceSession` netconv's in this process. `options` become the provider's defaults.

    That also reaches modules which have imported the class under its own name, and their subclasses of it. Sessions
    that are open stay with ONNX Runtime.
    """
    set_defaults(options)
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("onnxruntime.capi."):  # there, references and fallbacks find the real classes
            # `getattr` would wake modules that load lazily.
            namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            for name, (theirs, ours) in _REPLACEMENTS.items():
                if namespace.get(name) is theirs:
                    namespace[name] = ours
    for subclass in original.InferenceSession.__subclasses__():
        if not issubclass(subclass, InferenceSession):
            bases = (InferenceSession if base is original.InferenceSession else base for base in subclass.__bases__)
            subclass.__bases__ = tuple(bases)
