"""Opens a source, which is an ONNX file, a DLPrimitives description or a program of PyTorch's, as ONNX."""

import re
from pathlib import Path
from typing import Literal

import onnx

from netconv.base.errors import NetconvError
from netconv.formats.files import read_json
from netconv.formats.protos.parsing import external_file, follow_links, parse_onnx, refuse_other_files
from netconv.formats.protos.structure import check_extent, stored_tensors


def kind_of(path: Path) -> Literal["onnx", "netconv", "dlprim", "pt2"]:
    """A file's format, by its suffix or else its first bytes. The two kinds of JSON are told apart by their keys."""
    if path.suffix.lower() == ".pt2":
        return "pt2"
    if path.suffix.lower() not in (".js", ".json"):
        if path.suffix.lower() == ".onnx" or not path.is_file():
            return "onnx"
        with path.open("rb") as file:
            if not re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', file.read(256)):
                return "onnx"
    refuse_other_files(path)
    content = read_json(path)
    return "dlprim" if isinstance(content, dict) and "operators" in content else "netconv"


def open_source(path: Path, *, with_weights: bool, may_invent_weights: bool = False) -> onnx.ModelProto:
    """Opens a source as ONNX. Without `with_weights`, the large weights stay on disk as external data."""
    kind = kind_of(path)
    if kind == "netconv":
        raise NetconvError("it is neither an ONNX model nor a DLPrimitives description.")
    if kind == "dlprim":
        from netconv.formats.dlprim.reading import dlprim_as_onnx

        return dlprim_as_onnx(path, may_invent_weights=may_invent_weights)
    if kind == "pt2":
        from netconv.formats.pytorch.reading import pt2_as_onnx

        return pt2_as_onnx(path)
    proto = parse_onnx(path, with_weights=with_weights)
    if not proto.graph.output or not proto.opset_import:
        raise NetconvError("it holds no whole ONNX graph. Export or download it again.")
    check_extent(proto)
    if path.is_symlink():
        follow_links(_external_tensors(proto), path)
    return proto


def _external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in stored_tensors(proto) if tensor.external_data]


def source_files(path: Path, proto: onnx.ModelProto | None = None) -> list[Path]:
    """The source's own file, and then the files that hold its weights. `proto` is the source, if it is open already."""
    if kind_of(path) == "pt2":
        return [path.resolve()]
    if kind_of(path) == "dlprim":
        from netconv.formats.dlprim.reading import weights_files

        return [file.resolve() for file in (path, *weights_files(path))]
    if proto is None:
        proto = open_source(path, with_weights=False)
    path = path.resolve()
    return [path, *sorted({external_file(tensor, path.parent) for tensor in _external_tensors(proto)} - {path})]
