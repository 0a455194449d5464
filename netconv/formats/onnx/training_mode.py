"""Turns an export that was made in training mode into its inference form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from netconv.ir.operation import Operation, nested
from netconv.ir.types import Array

# The metadata in which a model that is opened for training keeps what its file records about that. Each value is JSON.
FIXED_WEIGHTS = "netconv.fixed_weights"  # the constants that are not trained
PARAMETERS = "netconv.parameters"  # the constants that are, if the file tells them from the others
COPIES = "netconv.copies"  # the results of Identity layers that stand for separate weights with equal values
DETACHED = "netconv.detached"  # the results of Identity layers that pass no gradient back
PADDING_ROWS = "netconv.padding_rows"  # by the names of embedding tables
UNTRAINABLE = "netconv.untrainable"  # the options of a DLPrimitives description that training cannot follow
TRAINING_METADATA = (FIXED_WEIGHTS, PARAMETERS, COPIES, DETACHED, PADDING_ROWS, UNTRAINABLE)


def recorded(metadata: Mapping[str, str], key: str) -> Any:
    """Reads one entry of the training metadata. It is empty if the model has none."""
    return json.loads(metadata.get(key, "{}"))


def to_inference_form(
    operations: Sequence[Operation], outputs: Sequence[str], constants: Mapping[str, Array]
) -> list[str]:
    """Makes BatchNormalization use its running statistics and turns Dropout off. Returns the layers changed."""
    everything = list(nested(operations))
    changed = []
    used = {*outputs, *(name for operation in everything for name in operation.inputs)}
    used.update(name for operation in everything for body in operation.subgraphs.values() for name in body.outputs)
    for operation in everything:
        if operation.op == "BatchNormalization" and (operation.attrs.get("training_mode") or operation.outputs[1:]):
            if not used.isdisjoint(filter(None, operation.outputs[1:])):
                continue  # the model is meant to train
            del operation.outputs[1:]
            operation.attrs.pop("training_mode", None)
            changed.append(operation.name)
        elif operation.op == "Dropout" and any(constants[n].any() for n in operation.inputs[2:] if n in constants):
            del operation.inputs[2:]
            changed.append(operation.name)
    return changed
