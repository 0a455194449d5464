"""Reads an ONNX file and its weights, each once.

Protobuf would copy the weights twice on the way, which is most of a conversion's time and memory. So the large
ones are cut out of the message before it is parsed, and become external data that lies in the file itself.
"""

import math
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from netconv.base.errors import NetconvError, gist
from netconv.base.heap import empty_weights
from netconv.formats.files import refuse_pointer
from netconv.ir.nibbles import NIBBLE_TYPES, kept_paired, paired_size
from netconv.ir.node import Stored, unpacked
from netconv.ir.types import STORABLE_TYPES, UINT8, Array

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types
_LARGE = 1 << 16
_EXPORT = "It looks like a PyTorch file: export the model with torch.onnx.export, or as .pt2 with torch.export."
_OTHER_FILES = {
    b"PK\x03\x04": _EXPORT,
    b"\x80\x02\x8a": _EXPORT,
    b"\x89HDF": "It is an HDF5 file. For a converted model, give the .json or .js beside it.",
    b"netconv plan": "It is a compiled plan. Give the model that it was compiled from.",
    b"DLPW": "It holds DLPrimitives weights. Give the .js beside it.",
}


def refuse_other_files(path: Path) -> None:
    """Recognizes the kinds of file that are often given by mistake, and says what to give instead."""
    refuse_pointer(path)
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise NetconvError("it is empty. Export or download it again.")
    if advice := next((text for magic, text in _OTHER_FILES.items() if start.startswith(magic)), None):
        raise NetconvError(f"it is not a model. {advice}")


def parse_onnx(path: Path, *, with_weights: bool) -> onnx.ModelProto:
    """Parses an ONNX file. External data always stays on disk, and without `with_weights` large weights do too."""
    refuse_other_files(path)
    try:
        if with_weights:
            return onnx.load(path, format="protobuf", load_external_data=False)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            model = _without_weights(data, path.resolve().name)
        _check_text(model)
        return model
    except DecodeError as error:
        raise NetconvError("it is not an ONNX model, or it is cut short. Export or download it again.") from error


def _check_text(message: Message) -> None:
    """Refuses a string that is not UTF-8, for which protobuf gives bytes."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for part in [value] if isinstance(value, Message) else value:
                _check_text(part)
        elif (
            field.type == field.TYPE_STRING
            and not isinstance(value, str)
            and not all(isinstance(x, str) for x in value)
        ):
            raise NetconvError(f"it is damaged: a {field.name} is not UTF-8 text. Export or download it again.")


def _without_weights(data: mmap.mmap, name: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    for number, whole, content in _fields(data, slice(0, len(data))):
        if number != _GRAPH:
            model.MergeFromString(data[whole])
            continue
        for inner, part, tensor in _fields(data, content):
            if inner == _INITIALIZER and tensor.stop - tensor.start > _LARGE:
                _refer_to(model.graph.initializer.add(), data, tensor, name)
            else:
                model.graph.MergeFromString(data[part])
    return model


def _refer_to(tensor: onnx.TensorProto, data: mmap.mmap, span: slice, name: str) -> None:
    fields = list(_fields(data, span))
    tensor.MergeFromString(b"".join(data[whole] for number, whole, _ in fields if number != _RAW_DATA))
    for content in [content for number, _, content in fields if number == _RAW_DATA][-1:]:
        if _plain_type(tensor) is None or onnx.external_data_helper.uses_external_data(tensor):
            tensor.raw_data = data[content]
        else:
            refer_to_file(tensor, name, content.start, content.stop - content.start)


def refer_to_file(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def _fields(data: mmap.mmap, span: slice) -> Iterator[tuple[int, slice, slice]]:
    """Each field of a message: its number, all of its bytes, and its content if that has a size."""
    position = span.start

    def varint() -> int:
        nonlocal position
        value = 0
        for count, byte in enumerate(data[position : min(position + 10, span.stop)]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                position += count + 1
                return value
        raise DecodeError

    while (start := position) < span.stop:
        number, kind = divmod(varint(), 8)
        size = varint() if kind in (_VARINT, _SIZED) else _FIXED_SIZES.get(kind, span.stop)
        position += 0 if kind == _VARINT else size
        if position > span.stop:
            raise DecodeError
        yield number, slice(start, position), slice(position - size if kind == _SIZED else position, position)


def _plain_type(tensor: onnx.TensorProto) -> np.dtype | None:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype if dtype.name in STORABLE_TYPES or dtype in NIBBLE_TYPES else None


def follow_links(tensors: Iterable[onnx.TensorProto], link: Path) -> None:
    """Points external data at the targets of its links.

    In a cache such as Hugging Face's, a model and its data are links to files of other names in one folder.
    """
    model = link.resolve()
    locations = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    for entry in locations:
        file = link.parent / str(entry.value).replace("\0", "")
        if entry.value != model.name and file.is_file() and file.resolve().is_relative_to(model.parent):
            entry.value = file.resolve().relative_to(model.parent).as_posix()


def external_file(tensor: onnx.TensorProto, folder: Path) -> Path:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    file = folder / str(location).replace("\0", "")
    is_beside = file.parent == folder and not file.is_symlink()  # the usual case, and resolving is slow
    if not is_beside and not file.resolve().is_relative_to(folder):
        raise NetconvError(f"its external data {location!r} lies outside the model's folder. Move it in.")
    if not file.is_file():
        raise NetconvError(f"its external data {file} is missing. Keep the two files together.")
    return file


def read_tensor(tensor: onnx.TensorProto, folder: Path) -> Array:
    """Reads a tensor's values. `folder` holds the external data, and must be a resolved path."""
    return unpacked(read_stored(tensor, folder))


def read_stored(tensor: onnx.TensorProto, folder: Path) -> Stored:
    """Reads a tensor as `read_tensor` does, but leaves external 4-bit values two in a byte."""
    try:
        dtype = _plain_type(tensor)
        if dtype is None or not onnx.external_data_helper.uses_external_data(tensor):
            return onnx.numpy_helper.to_array(tensor, str(folder))
        file = external_file(tensor, folder)
        shape = tuple(tensor.dims)
        size = paired_size(shape) if dtype in NIBBLE_TYPES else math.prod(shape) * dtype.itemsize
        place = {entry.key: entry.value for entry in tensor.external_data}
        offset = int(place.get("offset", 0))
        if (
            min(offset, *tensor.dims, 0) < 0
            or int(place.get("length", size)) != size
            or offset + size > file.stat().st_size
        ):
            refuse_pointer(file)
            raise ValueError(f"{file.name} does not hold its {size:,} bytes")
        content = _read_bytes(file, offset, size)
        return kept_paired(content, shape, dtype) if dtype in NIBBLE_TYPES else content.view(dtype).reshape(shape)
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise NetconvError(f"the weight {tensor.name!r} is damaged. Export the model again. ({gist(error)})") from error


def _read_bytes(file: Path, offset: int, size: int) -> Array:
    content = empty_weights((size,), UINT8)
    with file.open("rb") as stream:
        stream.seek(offset)
        if stream.readinto(content.data) < size:
            raise ValueError(f"{file.name} was cut short while it was read")
    return content
