"""Turns an export that was made in training mode into its inference form."""

from collections.abc import Mapping, Sequence

from netconv.ir.operation import Operation, nested
from netconv.ir.types import Array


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
