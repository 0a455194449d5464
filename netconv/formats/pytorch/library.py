"""PyTorch as an optional library, which is imported late and kept quiet."""

import importlib
import io
import logging
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import numpy as np

from netconv.base.errors import NetconvError, gist
from netconv.base.notices import without_notices


def is_module(source: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(source, torch.nn.Module)


def is_program(source: object) -> bool:
    return (export := sys.modules.get("torch.export")) is not None and isinstance(source, export.ExportedProgram)


def require_exporter() -> None:
    try:
        for name in ("torch._dynamo", "onnxscript"):  # now, so that no log handler takes a redirected stream
            importlib.import_module(name)
    except ImportError as error:
        raise NetconvError(
            "A PyTorch model needs PyTorch and its exporter: pip install torch onnxscript (netconv's `torch` extra)."
        ) from error


@contextmanager
def _same_random_state() -> Iterator[None]:
    """A module may draw from Python's generator or NumPy's."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def quietly(failure: str) -> Iterator[None]:
    """Runs PyTorch without its output, and restores the random generators. An error gets `failure` before its gist."""
    import torch

    try:
        with (
            without_notices(logging.CRITICAL),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            _same_random_state(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),  # which also undoes the caller's no_grad
        ):
            yield
    except NetconvError:
        raise
    except Exception as error:  # the user's code runs here
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:  # those only name the step
            cause = cause.__cause__
        raise NetconvError(f"{failure}: {gist(cause)}") from error
