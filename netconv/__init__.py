"""Convert and optimize ONNX models, and run them on OpenCL devices.

The names in `__all__` are the public API, with those of `netconv.passes`, `netconv.backend` and
`netconv.onnxruntime`. The rest is private.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from netconv.api.benching import bench
    from netconv.api.compiling import compile
    from netconv.api.optimizing import optimize
    from netconv.api.reporting import report
    from netconv.api.session import Session
    from netconv.api.trainer import Trainer
    from netconv.api.validating import validate
    from netconv.base.errors import NetconvError
    from netconv.formats.native.pair import load
    from netconv.ir.graph import Model
    from netconv.workflows.conversion.saving import save
    from netconv.workflows.conversion.workflow import convert

__all__ = [
    "Model",
    "NetconvError",
    "Session",
    "Trainer",
    "bench",
    "compile",
    "convert",
    "load",
    "optimize",
    "report",
    "save",
    "validate",
]

# In a clone without symbolic links, the links to kernels/, passes/ and runtime/ are text files.
if os.path.isfile(os.path.join(__path__[0], "runtime")):
    __path__.append(os.path.dirname(__path__[0]))

# Imported on first use, so that the command line starts without NumPy, ONNX or OpenCL.
_HOMES = {
    "Model": "netconv.ir.graph",
    "NetconvError": "netconv.base.errors",
    "Session": "netconv.api.session",
    "Trainer": "netconv.api.trainer",
    "bench": "netconv.api.benching",
    "compile": "netconv.api.compiling",
    "optimize": "netconv.api.optimizing",
    "report": "netconv.api.reporting",
    "validate": "netconv.api.validating",
    "convert": "netconv.workflows.conversion.workflow",
    "load": "netconv.formats.native.pair",
    "save": "netconv.workflows.conversion.saving",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "onnxruntime"):
        return import_module(f"netconv.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'netconv' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
