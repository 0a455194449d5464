"""Finds what makes a model differ from its reference on purpose."""

from collections.abc import Sequence
from pathlib import Path

from netconv.formats.files import blaming
from netconv.formats.opening import open_source
from netconv.ir.graph import Model
from netconv.ir.ops.quantization import RESCALING, SUMS_INTEGERS, WRITES_QUANTIZED
from netconv.passes.base import Stage
from netconv.passes.registry import all_passes
from netconv.peers.onnx_edits import nested_nodes

QUANTIZED_FILE = "the quantization of its file"
NOTHING_TO_SWITCH = "--blame ran no trial: the file was quantized before netconv read it, so no rewrite did that."

_QUANTIZED_OPS = RESCALING | SUMS_INTEGERS | WRITES_QUANTIZED


def lossy_passes(model: Model) -> list[str]:
    """The passes that change results and were applied to the model."""
    return [rule.name for rule in all_passes() if rule.is_lossy and model.layers_rewritten_by(rule.name)]


def lossy_causes(model: Model, reference: Path | None) -> list[str]:
    """The model's lossy passes, or else `QUANTIZED_FILE` if the model is quantized and its ONNX reference is not."""
    if passes := lossy_passes(model):
        return passes
    if reference is None or not any(layer.op in _QUANTIZED_OPS for layer in model.operations()):
        return []
    is_own_source = model.source is not None and model.source.path.resolve() == reference.resolve()
    return [] if is_own_source or _may_be_quantized(reference) else [QUANTIZED_FILE]


def _may_be_quantized(path: Path) -> bool:
    """Whether a file has quantized operators, or ONNX Runtime's own with integer weights, such as MatMulNBits."""
    with blaming(path):
        proto = open_source(path, with_weights=False, may_invent_weights=True)
    nodes = nested_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)])
    return any(
        node.op_type in _QUANTIZED_OPS or any(word in node.op_type for word in ("Quant", "Integer", "NBits", "QLinear"))
        for node in nodes
    )


def on_purpose(causes: Sequence[str]) -> str:
    folding = {rule.name for rule in all_passes() if rule.stage is Stage.FOLD}
    verb = "changed" if folding.issuperset(causes) else "rounded"
    return f"The model was {verb} on purpose, by {' and '.join(causes)}, which changes results."


def advice(causes: Sequence[str]) -> str:
    """What to tell a user whose lossy model fails."""
    text = (
        f"{on_purpose(causes)} Say what you accept: points of top-1 accuracy as --max-drop, on a folder of classes, "
        "or a relative error as --tolerance."
    )
    return text if QUANTIZED_FILE in causes else f"{text} --blame then finds the layers that must stay as they were."
