"""ONNX Runtime on the CPU, or ONNX's own reference evaluator where it refuses a model."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from netconv.model.cores import usable_cores
from netconv.model.errors import NetconvError, gist
from netconv.model.schemas import default_opset
from netconv.model.types import Array
from netconv.peers.onnx_edits import relax
from netconv.peers.runner import Runner

log = logging.getLogger(__name__)

_OLDEST_SOUND_OPSET = 14  # below it, onnx.reference's BatchNormalization and Softmax are wrong


class RefusedError(NetconvError):
    """The engine does not load the model."""


def onnxruntime_runner(proto: onnx.ModelProto, folder: Path, *, optimize: bool) -> Runner:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise RefusedError(f"ONNX Runtime refuses the model: {gist(error)}") from error
    if any("bfloat16" in info.type for info in (*session.get_inputs(), *session.get_outputs())):
        raise RefusedError("ONNX Runtime exchanges no bfloat16 with NumPy.")
    return _runner(session, [given.name for given in session.get_inputs()], "ONNX Runtime")


def evaluator_runner(proto: onnx.ModelProto, folder: Path) -> Runner:
    """It changes `proto`."""
    from onnx.reference import ReferenceEvaluator
    from onnx.version_converter import convert_version

    onnx.load_external_data_for_model(proto, str(folder))
    try:
        if (default_opset(proto) or _OLDEST_SOUND_OPSET) < _OLDEST_SOUND_OPSET:
            proto = convert_version(proto, _OLDEST_SOUND_OPSET)
        return _runner(ReferenceEvaluator(proto), [info.name for info in proto.graph.input], "onnx.reference")
    except Exception as error:
        raise RefusedError(f"onnx.reference refuses the model too: {gist(error)}") from error


def faithful_runner(proto: onnx.ModelProto, folder: Path) -> Runner:
    """Runs the model as it is, with no optimization. It does otherwise only if that fails, and then says so."""
    chosen: list[Runner] = []

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        if not chosen:
            try:
                outputs = (runner := onnxruntime_runner(proto, folder, optimize=False))(inputs)
            except NetconvError as error:
                runner, outputs = _second_best(proto, folder, inputs, error)
            chosen.append(runner)
            return outputs
        return chosen[0](inputs)

    return run


def _second_best(
    proto: onnx.ModelProto, folder: Path, inputs: Mapping[str, Array], problem: NetconvError
) -> tuple[Runner, list[Array]]:
    relax(relaxed := onnx.ModelProto.FromString(proto.SerializeToString()))
    with contextlib.suppress(RefusedError):
        outputs = (runner := onnxruntime_runner(relaxed, folder, optimize=False))(inputs)
        log.warning(f"{problem} The reference runs without the file's declared shapes, node names and IR version.")
        return runner, outputs
    log.warning(f"{problem} Using onnx.reference instead, which is slow.")
    runner = evaluator_runner(relaxed, folder)
    return runner, runner(inputs)


def _runner(session: Any, names: Sequence[str], engine: str) -> Runner:
    def run(inputs: Mapping[str, Array]) -> list[Array]:
        try:
            outputs = session.run(None, {name: inputs[name] for name in names if name in inputs})
        except Exception as error:
            raise NetconvError(f"{engine} cannot run the source on these inputs: {gist(error)}") from error
        return list(map(as_array, outputs))

    return run


def as_array(output: Any) -> Array:
    """A sequence, a map or an optional is compared as the list of all its values."""
    if not isinstance(output, list | dict | None):
        return np.asarray(output)
    items = output.values() if isinstance(output, dict) else output or ()
    return np.concatenate([as_array(item).ravel() for item in items] or [np.zeros(0)])
