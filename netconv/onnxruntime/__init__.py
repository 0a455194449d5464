"""ONNX Runtime's Python interface, on netconv's runtime. docs/onnxruntime.md describes it.

A name that is not defined here, such as `SessionOptions`, is ONNX Runtime's own.
"""

from typing import Any

import onnxruntime

from netconv.onnxruntime.binding import IOBinding
from netconv.onnxruntime.installing import install
from netconv.onnxruntime.interface import ModelMetadata, NodeArg
from netconv.onnxruntime.providers import get_available_providers
from netconv.onnxruntime.session import InferenceSession
from netconv.onnxruntime.values import OrtValue

__all__ = [
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "get_available_providers",
    "install",
]
__all__ += [name for name in vars(onnxruntime) if not name.startswith("_") and name not in __all__]


def __getattr__(name: str) -> Any:
    return getattr(onnxruntime, name)
