"""The list of operators in docs/operators.md, from their records and lowerings."""

import onnx

from netconv.model.functions import has_function_body
from netconv.model.ops.table import FAMILIES
from netconv.runtime.lowering.table import LOWERINGS

HEADING = "## Operators by family\n"
ON_THE_HOST = {"Constant", "If", "Shape", "Size"}  # binding resolves them


def runs(op):
    return (
        op in LOWERINGS
        or op in ON_THE_HOST
        or (has_function_body(op, onnx.defs.onnx_opset_version()) and op not in REFUSED)
    )


REFUSED = {"Bernoulli", "SequenceMap"}  # their definitions need a random operator or a loop


def section():
    def listed(operators):
        return ", ".join(
            sorted(op.name + "*" * (op.evaluate is not None) + "†" * (op.flops is not None) for op in operators)
        )

    rows = "".join(
        f"| {family.__name__.rpartition('.')[2]} | {listed(op for op in family.OPERATORS if runs(op.name))} "
        f"| {listed(op for op in family.OPERATORS if not runs(op.name))} |\n"
        for family in FAMILIES
    )
    return (
        f"{HEADING}\nAn asterisk marks those that are folded where their inputs are constant, and a dagger those "
        "whose FLOPs `inspect` counts.\n\n"
        f"| Family | Runs | Converts only |\n|---|---|---|\n{rows.replace('*', chr(92) + '*')}\n"
    )
