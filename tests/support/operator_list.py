"""The list of operators in docs/operators.md, from their records and lowerings."""

import onnx

from netconv.ir.functions import has_function_body
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import CATEGORIES, record_of
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.execution.sequences import SEQUENCE_STEPS

HEADING = "## Operators by category\n"
ON_THE_HOST = {"Constant", "If", "Shape", "Size"}  # binding resolves them


def runs(op):
    is_staged = record_of(op).kind in (Kind.DATA_SHAPED, Kind.LOOP) or op in SEQUENCE_STEPS
    return op in LOWERINGS or op in ON_THE_HOST or is_staged or has_function_body(op, onnx.defs.onnx_opset_version())


def section():
    def listed(operators):
        return ", ".join(
            sorted(
                op.name + "*" * (op.evaluate is not None) + "†" * (op.flops is not None)
                for op in operators
                if not op.result_type
            )
        )

    rows = "".join(
        f"| {category.__name__.rpartition('.')[2]} | {listed(op for op in category.OPERATORS if runs(op.name))} "
        f"| {listed(op for op in category.OPERATORS if not runs(op.name))} |\n"
        for category in CATEGORIES
        if any(not op.result_type for op in category.OPERATORS)
    )
    return (
        f"{HEADING}\nAn asterisk marks those that are folded where their inputs are constant, and a dagger those "
        "whose FLOPs `inspect` counts.\n\n"
        f"| Category | Runs | Converts only |\n|---|---|---|\n{rows.replace('*', chr(92) + '*')}\n"
    )
