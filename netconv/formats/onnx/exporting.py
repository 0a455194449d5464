"""Writes a model as standard ONNX. Fused groups and in-place marks are netconv's own, so they are left out."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx

from netconv.base.version import VERSION
from netconv.formats.files import blaming
from netconv.formats.guard import WriteGuard, files_of_source
from netconv.formats.onnx.checking import checked_message
from netconv.formats.onnx.half import with_float16
from netconv.formats.onnx.message import written_opset
from netconv.formats.protos.parsing import refer_to_file
from netconv.formats.writing.authorship import DIGEST_LENGTH, is_onnx_data, is_ours
from netconv.formats.writing.companions import home_of
from netconv.formats.writing.replacing import is_null_device, replacing
from netconv.ir.graph import Model
from netconv.ir.types import Array

MOST_EMBEDDED_BYTES = 2000 << 20  # a protobuf message ends at 2 GiB
_PAGE = 1 << 16  # engines map external data that is aligned to this


def write_onnx(model: Model, path: Path, guard: WriteGuard) -> list[Path]:
    proto, weights = _without_large_weights(with_float16(model))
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
    """The data files that the model now at this path refers to.

    A similar name is not enough, since such a file may belong to a model that has been renamed.
    """
    home = Path(os.path.realpath(path))
    if not is_ours(home):
        return set()
    return {file for file in files_of_source(home) if file.name.startswith(f"{home.name}.")}


def _without_large_weights(model: Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The message and its large weights, apart, so that the checker only has to read the small part."""
    opset = written_opset(model)
    proto = checked_message(model, opset)
    proto.producer_name, proto.producer_version = "netconv", VERSION
    onnx.helper.set_model_props(proto, model.metadata)
    constants, inputs = model.constants(), len(model.graph.inputs)
    weights = {info.name: constants[info.name] for info in proto.graph.input[inputs:]}
    if onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True) < proto.ir_version and opset < 9:
        proto.ir_version -= 1  # these opsets go with the IR version in which every weight is an input too
        make_info = onnx.helper.make_tensor_value_info
        proto.graph.input.extend(make_info(t.name, t.data_type, t.dims) for t in proto.graph.initializer)
    else:
        del proto.graph.input[inputs:]
    return proto, weights


def _write_external(
    proto: onnx.ModelProto, weights: Mapping[str, Array], path: Path, guard: WriteGuard, rename: ExitStack
) -> Path:
    """Writes the weights to a file named by its content, so no interruption can pair a model with other weights."""
    offsets = {}
    size = 0
    digest = hashlib.sha256()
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
