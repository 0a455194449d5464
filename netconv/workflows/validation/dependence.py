"""Which of a model's tensors depend on the values of its inputs."""

from netconv.ir.graph import Model
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of


def independent_tensors(model: Model) -> set[str]:
    """Those that follow from the weights and the inputs' shapes alone."""
    names = {"", *model.constants()}
    for layer in (layer for group in model.all_layers() for layer in group):
        is_fixed = names.issuperset(layer.inputs) and record_of(layer.op).kind != Kind.RANDOM
        if is_fixed or layer.op in ("Shape", "Size"):
            names.update(layer.outputs)
    return names
