"""What PyTorch's exporters record about how a model is trained."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from netconv.base.errors import abridged
from netconv.formats.training_metadata import COPIES, DETACHED, FIXED_WEIGHTS, PADDING_ROWS, PARAMETERS, TRAINED_WEIGHTS
from netconv.ir.operation import Operation
from netconv.ir.types import Array

log = logging.getLogger(__name__)

# The dynamo exporter notes the role of each tensor, and the call behind each node.
_SIGNATURE, _CALL = "pkg.torch.export.ExportedProgram.graph_signature", "pkg.torch.onnx.fx_node"
_ROLE = re.compile(r": (?P<role>[A-Z_]+) target='(?P<name>.*?)'")
_PADDED = re.compile(r"aten\.embedding\.default\]\(args = \([^,]+, [^,]+, (?P<row>\d+)")
_MERGED = re.compile(r"Identity_\d+")  # as TorchScript's exporter names what stands for an equal weight


def training_records(
    proto: onnx.ModelProto, operations: Sequence[Operation], constants: Mapping[str, Array]
) -> dict[str, str]:
    """The training metadata (see `training_metadata.py`) of a PyTorch export, from its operations as they were read."""
    if proto.producer_name != "pytorch":
        return {}
    roles: dict[str, list[str]] = {}
    for match in _ROLE.finditer(_note(proto.graph, _SIGNATURE)):
        roles.setdefault(match["role"], []).append(match["name"])
    norms = [operation for operation in operations if operation.op == "BatchNormalization"]
    updated = {
        name for norm in norms if norm.attrs.get("training_mode") or norm.outputs[1:] for name in norm.inputs[3:]
    }
    updated.update(roles.get("BUFFER_MUTATION", ()))
    statistics = {name for norm in norms for name in norm.inputs[3:]}
    is_training = bool(updated & statistics) or any(_drops(operation, constants) for operation in operations)
    is_mode_known = is_training or any(entry.key == TRAINED_WEIGHTS for entry in proto.metadata_props)
    if norms and not is_mode_known:
        log.warning(
            f"The file does not tell whether {abridged((repr(norm.name) for norm in norms), 3)} should stay in eval() "
            "mode, so each batch's own statistics are used. --freeze keeps a layer's running statistics."
        )
    fixed = {*roles.get("BUFFER", ()), *roles.get("CONSTANT_TENSOR", ())} - statistics
    if is_training:
        fixed |= statistics - updated - set(roles.get("PARAMETER", ()))
    calls = {node.output[0]: _note(node, _CALL) for node in proto.graph.node if node.output}
    records = {
        FIXED_WEIGHTS: sorted(fixed),
        PARAMETERS: roles.get("PARAMETER"),
        # In training mode, that exporter merges only weights that share their memory.
        COPIES: [] if is_training else [op.outputs[0] for op in operations if _MERGED.fullmatch(op.name)],
        DETACHED: [name for name, call in calls.items() if "aten.detach." in call],
        PADDING_ROWS: dict(_padding_rows(operations, constants, calls)),
    }
    return {key: json.dumps(value) for key, value in records.items() if value}


def _note(holder: onnx.GraphProto | onnx.NodeProto, key: str) -> str:
    return next((entry.value for entry in holder.metadata_props if entry.key == key), "")


def _drops(operation: Operation, constants: Mapping[str, Array]) -> bool:
    return operation.op == "Dropout" and any(constants[n].any() for n in operation.inputs[2:] if n in constants)


def _padding_rows(
    operations: Sequence[Operation], constants: Mapping[str, Array], calls: Mapping[str, str]
) -> Iterator[tuple[str, int]]:
    """Yields each embedding table's padding row. If the call is not recorded, a single row of zeros is taken."""
    for operation in operations:
        table = constants.get(operation.inputs[0]) if operation.op == "Gather" else None
        if table is None or table.ndim != 2 or table.dtype.kind != "f" or operation.attrs.get("axis"):
            continue
        if call := calls.get(operation.outputs[0]):
            if match := _PADDED.search(call):
                yield operation.inputs[0], int(match["row"])
        elif len(rows := np.flatnonzero(~table.any(axis=1))) == 1 < len(table):
            log.warning(
                f"Row {rows[0]} of {operation.inputs[0]!r} is all zeros, so it is taken for padding, and is not "
                f"trained. --unfreeze {operation.name!r} trains it."
            )
            yield operation.inputs[0], int(rows[0])
