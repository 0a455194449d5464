"""Model to standard ONNX. Fused groups and in-place marks are netconv's own, so only the graph goes out."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from netconv.formats.authorship import DIGEST_LENGTH, is_onnx_data, is_ours
from netconv.formats.companions import home_of
from netconv.formats.files import blaming
from netconv.formats.guard import WriteGuard, files_of_source
from netconv.formats.onnx_file import refer_to_file
from netconv.formats.onnx_lifting import DROPPED_MODE
from netconv.formats.replacing import is_null_device, replacing
from netconv.model.binding import Binder
from netconv.model.errors import NetconvError, UnsupportedError
from netconv.model.graph import Model
from netconv.model.inference import output_type, to_onnx
from netconv.model.operators import INFERENCE_OPSET, Operation
from netconv.model.types import Array

MOST_EMBEDDED_BYTES = 2000 << 20  # a protobuf message ends at 2 GiB
_PAGE = 1 << 16  # engines map external data that is aligned to this
_TRIAL_SIZE = 64


def write_onnx(model: Model, path: Path, guard: WriteGuard) -> list[Path]:
    proto, weights = _without_large_weights(model)
    written = [path]
    with blaming(path):
        earlier_data = _own_data(path)
        with replacing(path) as new, ExitStack() as data_rename:
            if sum(values.nbytes for values in weights.values()) <= MOST_EMBEDDED_BYTES:
                proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
            elif not is_null_device(path):
                written.append(_write_external(proto, weights, path, guard, data_rename))
            new.write_bytes(proto.SerializeToString())
        for data in earlier_data - {file.resolve() for file in written}:
            if is_onnx_data(data) and not guard.read_as(data):
                data.unlink()
    return written


def _own_data(path: Path) -> set[Path]:
    """What an earlier model of this name refers to. Data of a like name may serve one that has been renamed since."""
    home = Path(os.path.realpath(path))
    if not is_ours(home):
        return set()
    return {file for file in files_of_source(home) if file.name.startswith(f"{home.name}.")}


def _without_large_weights(model: Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Checked while it is small."""
    for node in model.graph.nodes:
        if node.attrs.get("coordinate_transformation_mode") == DROPPED_MODE.decode():
            raise Operation.of(node).error(f"ONNX no longer has the mode {DROPPED_MODE.decode()}.", UnsupportedError)
    if shapeless := [tensor.name for tensor in model.graph.inputs if tensor.shape is None]:
        raise NetconvError(f"Standard ONNX needs the rank of the input {shapeless[0]!r}. Give it with --input-shape.")
    proto = to_onnx(model, weights=False)
    if model.opset < INFERENCE_OPSET and any(node.attrs.get("ceil_mode") for node in model.graph.nodes):
        proto.opset_import[0].version = INFERENCE_OPSET
    proto.producer_name, proto.producer_version = "netconv", version("netconv")
    onnx.helper.set_model_props(proto, model.metadata)
    for tensor, info in zip(model.graph.outputs, proto.graph.output, strict=True):
        rank = _rank(model, tensor.name) if tensor.shape is None else None
        info.type.CopyFrom(output_type(model, tensor, rank).to_proto())
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise NetconvError(f"The model is not standard ONNX: {str(error).splitlines()[0]}") from error
    constants, inputs = model.constants(), len(model.graph.inputs)
    weights = {info.name: constants[info.name] for info in proto.graph.input[inputs:]}
    del proto.graph.input[inputs:]
    return proto, weights


def _rank(model: Model, output: str) -> int:
    """ONNX wants every output's rank. Where inference finds none, sizes like a real input's show it."""
    inputs = model.graph.inputs
    shapes = {t.name: tuple(dim if isinstance(dim, int) else _TRIAL_SIZE for dim in t.shape or ()) for t in inputs}
    try:
        return len(Binder(model, {node.op for node in model.graph.nodes}).bind(shapes).tensors[output].shape)
    except NetconvError as error:
        raise NetconvError(f"The rank of the output {output!r} is not known. Give --input-shape. ({error})") from error


def _write_external(
    proto: onnx.ModelProto, weights: Mapping[str, Array], path: Path, guard: WriteGuard, rename: ExitStack
) -> Path:
    """The file is named by its content, so no interruption can pair a model with other weights."""
    offsets, size, digest = {}, 0, hashlib.sha256()
    for name, values in weights.items():
        digest.update(padding := bytes(-size % _PAGE))
        digest.update(np.ascontiguousarray(values).data)
        offsets[name] = size + len(padding)
        size = offsets[name] + values.nbytes
    home = home_of(path)
    data = home.with_name(f"{home.name}.{digest.hexdigest()[:DIGEST_LENGTH]}.data")
    if not is_onnx_data(data):
        guard.check(derived=[data])
        with rename.enter_context(replacing(data, like=path)).open("wb") as file:
            for name, values in weights.items():
                file.write(bytes(offsets[name] - file.tell()))
                file.write(np.ascontiguousarray(values).data)
    for name, values in weights.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = proto.graph.initializer.add(name=name, data_type=kind, dims=values.shape)
        refer_to_file(tensor, data.name, offsets[name], values.nbytes)
    return data
