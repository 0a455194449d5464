"""Looks up rows in a table of 4-bit or 8-bit weights, and dequantizes only those."""

from netconv.ir.types import FLOAT32, INT32
from netconv.kernels.core.formula import Expression, Lookup, argument, as_float, literal, lookup, term
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import View
from netconv.kernels.gemm.narrow_weights import NarrowWeights, block_width
from netconv.runtime.compiler.lowering.quantized import QuantizedValues, dequantized, parameter


def table_obstacle(table: QuantizedValues, axis: int) -> str | None:
    """Returns why a Gather along this axis cannot read the table as it is, or None if it can."""
    if table.values.rank != 2 or axis != 0:
        return "only the rows of a matrix are looked up as they are"
    return table.transposed().narrow_obstacle()


def dequantized_rows(table: QuantizedValues, rows: Expression, target: Target) -> Expression:
    """Returns the table's values at `rows`, which broadcasts along the last axis."""
    count, width = table.values.shape
    is_multiplied = table.values.storage.is_multiplied
    if table.scaling.bits == 8 and not table.scaling.block and not is_multiplied:
        views = (table.values, table.scaling.scale, table.scaling.zero)
        return dequantized(*(_rows_as_floats(view, rows) for view in views))
    b = table.transposed()
    scales, zeros, part = b.in_parts()
    # The rows lie one after the other, unless a product needs them in its own order.
    block = block_width(count, target) if is_multiplied else 1
    packed = NarrowWeights.pack(b.values, scales, zeros, block)
    bits = table.scaling.bits
    column = View.counter((width,))

    def entry(view: View, columns_each: int) -> Expression:
        code = f"(uint){{0}} / {block} * {{2}} + (uint){{0}} % {block} + (uint){{1}} / {columns_each} * {block}"
        offset = term(code, rows, column, argument(view.strides[0]), dtype=INT32)
        return lookup(view.at(0, 0).at(0, 0).at(0, 0), offset)

    code = f"{{0}} >> {{1}} % {32 // bits} * {bits} & {(1 << bits) - 1}"
    value = term(code, entry(packed.quantized, 32 // bits), column, dtype=INT32)
    zero = as_float(entry(packed.zeros, part)) if packed.zeros else literal(1 << bits - 1)
    return term("((real){0} - {1}) * {2}", value, zero, entry(packed.scales, part))


def _rows_as_floats(view: View, rows: Expression) -> Expression:
    """Reads rows as they lie, which vectors can do."""
    if not view.rank:
        return parameter(view)
    offset = term("{0} * {1}", rows, argument(view.strides[0]), dtype=INT32)
    return Lookup("", (view.at(0, 0), offset), FLOAT32)
