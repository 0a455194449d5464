"""ONNX Runtime on the CPU, or ONNX's own reference evaluator where it refuses a model."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from netconv.formats.files import blaming
from netconv.formats.onnx_lifting import lift
from netconv.formats.onnx_source import names_read, normalize, to_inference_form
from netconv.formats.sources import open_source
from netconv.model.errors import NetconvError, suggestion
from netconv.model.types import Array, TensorType
from netconv.peers.runner import Reference, Runner, usable_cores

log = logging.getLogger(__name__)


def prepare_source(path: Path, outputs: Sequence[str], *, may_invent_weights: bool = False) -> onnx.ModelProto:
    """The file's inference form, cut at the given outputs. Nothing else of netconv's conversion touches it."""
    with blaming(path):
        proto = normalize(open_source(path, with_weights=True, may_invent_weights=may_invent_weights))
        to_inference_form(proto)
        cut(proto.graph, outputs)
    # onnx stamps new files with its newest IR version, which ONNX Runtime may not know yet.
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = min(proto.ir_version, max(needed, 7))
    return proto


def cut(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    defined = {name for node in graph.node for name in node.output}
    defined |= {tensor.name for tensor in (*graph.input, *graph.initializer)}
    for name in outputs:
        if name not in defined:
            raise NetconvError(f"it has no tensor {name!r} to compare with.{suggestion(name, defined)}")
    wanted = set(outputs)
    for index in reversed(range(len(graph.node))):
        if wanted.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            wanted.update(filter(None, names_read(graph.node[index])))
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name not in wanted:
            del graph.input[index]
    del graph.output[:], graph.value_info[:]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))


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
        raise NetconvError(f"ONNX Runtime refuses the model: {error}") from error
    return _runner(session, [each.name for each in session.get_inputs()], "ONNX Runtime")


def onnx_reference(proto: onnx.ModelProto, folder: Path) -> Reference:
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [info for info in proto.graph.input if info.name not in weights]
    try:
        run = onnxruntime_runner(proto, folder, optimize=False)
    except NetconvError as refusal:
        from onnx.reference import ReferenceEvaluator

        log.warning(f"{refusal}\nUsing onnx.reference instead, which is slow.")
        onnx.load_external_data_for_model(proto, str(folder))
        # Lifted, because its BatchNormalization is wrong below opset 14.
        run = _runner(ReferenceEvaluator(lift(proto)), [info.name for info in inputs], "onnx.reference")
    shapes = {info.name: TensorType.from_proto(info.type).shape for info in inputs}
    return Reference(run, {name: shape[0] for name, shape in shapes.items() if shape and isinstance(shape[0], int)})


def _runner(session: Any, names: Sequence[str], engine: str) -> Runner:
    def run(inputs: Mapping[str, Array]) -> list[Array]:
        try:
            outputs = session.run(None, {name: inputs[name] for name in names if name in inputs})
        except Exception as error:
            raise NetconvError(f"{engine} cannot run the source on these inputs: {error}") from error
        return [np.asarray(output) for output in outputs]

    return run
