"""Checks that a module which is exported for training can also give the model for inference."""

import json
from contextlib import suppress
from typing import Any

import onnx

from netconv.base.errors import NetconvError
from netconv.base.notices import without_notices
from netconv.formats.training_metadata import TRAINING_ONLY
from netconv.ir.graph import Model
from netconv.peers.onnx_runtime import onnxruntime_runner
from netconv.workflows.conversion.saving import written_temporarily
from netconv.workflows.training.drops import without_drops


def note_training_only_code(model: Model, module: Any, example_inputs: Any) -> None:
    """Marks the model if it differs from the module in `eval()` mode by more than its drops and BatchNorm layers."""
    from netconv.formats.pytorch.comparing import matches_eval_mode
    from netconv.formats.pytorch.examples import Example

    if not any(part.training for part in module.modules()):
        return
    example = Example.of(module, example_inputs).copied()
    # A model that ONNX Runtime refuses can still be trained.
    with (
        suppress(NetconvError, TypeError),
        without_notices(),
        written_temporarily(without_drops(model), "onnx") as files,
    ):
        run = onnxruntime_runner(onnx.load(files[0], load_external_data=False), files[0].parent, optimize=False)
        arrays = (tensor.numpy() for tensor in example.tensors.values())
        outputs = run({port.name: array for port, array in zip(model.graph.inputs, arrays, strict=True)})
        if not matches_eval_mode(module, example, outputs[0]):
            model.metadata[TRAINING_ONLY] = json.dumps(type(module).__name__)
