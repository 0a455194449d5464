"""Keeps a model that ONNX's checker rejects from being written, and finds an opset in which it can be."""

import contextlib
import logging
import re
from pathlib import Path

import onnx

from netconv.base.errors import NetconvError, UnsupportedError, gist
from netconv.formats.onnx.message import declare_outputs, to_onnx
from netconv.formats.opening import kind_of
from netconv.ir.graph import Model
from netconv.ir.opsets.choice import check_own_opsets
from netconv.ir.schemas import OLDEST_WRITTEN_OPSET

log = logging.getLogger(__name__)

_DROPPED_MODE = "tf_half_pixel_for_nn"  # at opset 13. The runtime still knows it.
_REJECTIONS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError)
_IN_INFERENCE = re.compile(r"\(op_type:(?P<op>\w+), node name: (?P<name>.*?)\): ")
_IN_CHECKER = re.compile(r"Bad node spec for node\. Name: (?P<name>.*) OpType: (?P<op>\w+)")


def checked_message(model: Model, opset: int) -> onnx.ModelProto:
    """The checked ONNX message, without the large weights.

    It may fail ONNX's checker only if the source is not known to pass it.
    """
    check_own_opsets(model, opset)
    try:
        proto = _message(model, opset)
    except UnsupportedError as error:
        other = _other_opset(model, opset)
        if other is None and not _source_passes(model):
            other = _other_opset(model, opset, must_pass=False)
        raise UnsupportedError(f"{error} {_advice(other)}") from error
    if (complaint := _complaint(proto, opset)) is None:
        return proto
    # Engines run many files that the checker rejects, so a source's own fault is passed on.
    source_passes = _source_passes(model)
    if source_passes is False and opset >= (model.source_opset or model.opset):
        log.warning(f"ONNX's checker accepts neither the source nor the written model. {complaint}")
    elif (other := _other_opset(model, opset)) or source_passes:
        raise UnsupportedError(f"{complaint} {_advice(other)}")
    else:
        log.warning(f"ONNX's checker does not accept the written model in any opset. {complaint}")
    return proto


def _message(model: Model, opset: int) -> onnx.ModelProto:
    for operation in model.operations():
        if opset > 12 and operation.attrs.get("coordinate_transformation_mode") == _DROPPED_MODE:
            raise operation.error(f"ONNX no longer has the mode {_DROPPED_MODE}.", UnsupportedError)
    try:
        proto = to_onnx(model, weights=False, opset=opset)
        declare_outputs(proto, model)
    except _REJECTIONS as error:  # from onnx's inference, or from its definition of an operator
        raise UnsupportedError(f"The model is not valid ONNX in opset {opset}: {gist(error)}") from error
    return proto


def _complaint(proto: onnx.ModelProto, opset: int) -> str | None:
    for output in proto.graph.output:
        if not output.HasField("type") or _lacks_rank(output.type):
            return f"ONNX needs the type and rank of the output {output.name!r}, which are not known."
    try:
        onnx.checker.check_model(proto, full_check=True)
    except _REJECTIONS as error:
        reason = gist(error)
        if places := list(_IN_INFERENCE.finditer(reason)):  # the last is the innermost
            reason = reason[places[-1].end() :]
        if place := places[-1] if places else _IN_CHECKER.search(str(error)):
            return f"Layer {place['name']!r} ({place['op']}): opset {opset} cannot express it: {reason}"
        return f"The model is not valid ONNX in opset {opset}: {reason}"
    return None


def _lacks_rank(kind: onnx.TypeProto) -> bool:
    return kind.HasField("tensor_type") and not kind.tensor_type.HasField("shape")


def _other_opset(model: Model, failed: int, *, must_pass: bool = True) -> int | None:
    """The nearest later opset in which the model can be written, or else the nearest earlier one."""
    later = range(failed + 1, onnx.defs.onnx_opset_version() + 1)
    for opset in (*later, *reversed(range(OLDEST_WRITTEN_OPSET, failed))):
        with contextlib.suppress(NetconvError):
            check_own_opsets(model, opset)
            proto = _message(model, opset)
            if not must_pass or _complaint(proto, opset) is None:
                return opset
    return None


def _advice(opset: int | None) -> str:
    if opset:
        return f"Use --opset {opset}."
    return "No opset gives a valid file. Try --passes none or other --outputs, or keep netconv's own format."


def _source_passes(model: Model) -> bool | None:
    """Whether the source passes ONNX's checker, or None if there is no ONNX source."""
    if model.source is None or not _is_onnx(model.source.path):
        return None
    try:
        onnx.checker.check_model(model.source.path, full_check=True)
    except _REJECTIONS:
        return False
    return True


def _is_onnx(path: Path) -> bool:
    return path.is_file() and kind_of(path) == "onnx"
