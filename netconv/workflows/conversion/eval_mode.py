"""Checks that a module which is exported for training can also give the model for inference."""

import json
from typing import Any

import onnx

from netconv.base.errors import NetconvError
from netconv.base.given_inputs import without_tensors
from netconv.base.notices import without_notices
from netconv.formats.training_metadata import TRAINING_ONLY
from netconv.ir.graph import Model
from netconv.peers.onnx_runtime import FaithfulRunner
from netconv.peers.runner import Provenance
from netconv.workflows.conversion.saving import written_temporarily
from netconv.workflows.training.drops import without_drops


def note_training_only_code(model: Model, module: Any, example: Any) -> None:
    """Marks the model unless it is shown to differ from the module in `eval()` mode only by drops and BatchNorm."""
    if not any(part.training for part in module.modules()):
        return
    name = type(module).__name__
    try:
        if _matches_eval_mode(model, module, example):
            return
        reason = f"The code of {name} computes something else in eval() mode."
    except NetconvError as error:  # the model can still be trained
        reason = f"{name} cannot be compared with itself in eval() mode. {str(error).rstrip('.')}."
    model.metadata[TRAINING_ONLY] = json.dumps(reason)


def _matches_eval_mode(model: Model, module: Any, example: Any) -> bool:
    from netconv.formats.pytorch.comparing import matches_eval_mode

    arrays = map(without_tensors, example.tensors.values())
    with without_notices(), written_temporarily(without_drops(model), "onnx") as files:
        proto = onnx.load(files[0], load_external_data=False)
        run = FaithfulRunner(proto, files[0].parent, Provenance("onnxruntime"))
        outputs = run({port.name: array for port, array in zip(model.graph.inputs, arrays, strict=True)})
    return matches_eval_mode(module, example, outputs)
