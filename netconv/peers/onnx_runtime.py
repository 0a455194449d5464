"""ONNX Runtime on the CPU, or ONNX's own reference evaluator where it refuses a model."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection as original  # which `install()` leaves as it is

from netconv.base.cores import usable_cores
from netconv.base.errors import NetconvError, gist
from netconv.ir.schemas import default_opset
from netconv.ir.types import Array
from netconv.peers.onnx_edits import relax
from netconv.peers.runner import Provenance, RefusedError, Runner
from netconv.peers.worker import CrashError, in_child_process

_OLDEST_CORRECT_OPSET = 14  # below it, onnx.reference's BatchNormalization and Softmax are wrong


def onnxruntime_runner(proto: onnx.ModelProto, folder: Path, *, optimize: bool) -> Runner:
    """ONNX Runtime in this process, where it can be timed."""
    return _load(proto.SerializeToString(), folder, optimize=optimize)


def isolated_runner(proto: onnx.ModelProto, folder: Path) -> Runner:
    """ONNX Runtime in a child process, unoptimized. The first run raises RefusedError if the model does not load."""
    return in_child_process(partial(_load, proto.SerializeToString(), folder, optimize=False))


def sharing_runner(proto: onnx.ModelProto) -> Runner:
    """ONNX Runtime in this process, taking turns with NumPy. It computes quantized layers in floats."""
    settings = {"session.intra_op.allow_spinning": "0", "session.disable_quant_qdq": "1"}
    return _load(proto.SerializeToString(), Path(), optimize=True, settings=settings)


def _load(model: bytes, folder: Path, *, optimize: bool, settings: Mapping[str, str] = {}) -> Runner:
    options = onnxruntime.SessionOptions()
    for setting in settings.items():
        options.add_session_config_entry(*setting)
    options.log_severity_level = 4
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = original.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise RefusedError(f"ONNX Runtime refuses the model: {gist(error)}") from error
    if any("bfloat16" in info.type for info in (*session.get_inputs(), *session.get_outputs())):
        raise RefusedError("ONNX Runtime cannot exchange bfloat16 with NumPy.")
    return _runner(session, [given.name for given in session.get_inputs()], "ONNX Runtime")


def evaluator_runner(proto: onnx.ModelProto, folder: Path) -> Runner:
    """A runner on `onnx.reference`. It changes `proto`."""
    from onnx.reference import ReferenceEvaluator
    from onnx.version_converter import convert_version

    onnx.load_external_data_for_model(proto, str(folder))
    try:
        if (default_opset(proto) or _OLDEST_CORRECT_OPSET) < _OLDEST_CORRECT_OPSET:
            proto = convert_version(proto, _OLDEST_CORRECT_OPSET)
        return _runner(ReferenceEvaluator(proto), [info.name for info in proto.graph.input], "onnx.reference")
    except Exception as error:
        raise RefusedError(f"onnx.reference refuses the model too: {gist(error)}") from error


class FaithfulRunner:
    """Runs the model as it is, with no optimization. If that fails, it falls back, and records how."""

    def __init__(self, proto: onnx.ModelProto, folder: Path, provenance: Provenance) -> None:
        self._proto = proto
        self._folder = folder
        self._provenance = provenance
        self._runner = isolated_runner(proto, folder)
        self._has_run = False

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        try:
            outputs = self._runner(inputs)
        except NetconvError as error:
            if self._has_run and not isinstance(error, CrashError):
                raise
            outputs = self._fall_back(inputs, error)
        self._has_run = True
        return outputs

    def _fall_back(self, inputs: Mapping[str, Array], problem: NetconvError) -> list[Array]:
        relaxed = onnx.ModelProto.FromString(self._proto.SerializeToString())
        relax(relaxed)
        if not isinstance(problem, CrashError):
            with contextlib.suppress(RefusedError):
                runner = isolated_runner(relaxed, self._folder)
                outputs = runner(inputs)
                self._runner = runner
                self._provenance.note(
                    f"{problem} The reference runs without the file's declared shapes, node names and IR version."
                )
                return outputs
        self._provenance.note(f"{problem} Using onnx.reference instead, which is slow.")
        self._runner = evaluator_runner(relaxed, self._folder)
        self._provenance.engine = "onnx.reference"
        return self._runner(inputs)


def _runner(session: Any, names: Sequence[str], engine: str) -> Runner:
    def run(inputs: Mapping[str, Array]) -> list[Array]:
        try:
            outputs = session.run(None, {name: inputs[name] for name in names if name in inputs})
        except Exception as error:
            raise NetconvError(f"{engine} cannot run the source on these inputs: {gist(error)}") from error
        return list(map(as_array, outputs))

    return run


def as_array(output: Any) -> Array:
    """An output as an array. A sequence, a map or an optional becomes the list of all its values."""
    if not isinstance(output, list | dict | None):
        return np.asarray(output)
    items = output.values() if isinstance(output, dict) else output or ()
    return np.concatenate([as_array(item).ravel() for item in items] or [np.zeros(0)])
