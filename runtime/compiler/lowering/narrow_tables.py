"""Looks up rows in a table of 4-bit or 8-bit weights, and dequantizes only those."""

from netconv.ir.types import INT32
from netconv.kernels.core.formula import Expression, argument, as_float, literal, lookup, term
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import View
from netconv.kernels.gemm.narrow_weights import NarrowWeights, block_width
from netconv.runtime.compiler.lowering.quantized import QuantizedValues


def table_obstacle(table: QuantizedValues, axis: int) -> str | None:
    """Returns why a Gather along this axis cannot read the table as it is, or None if it can."""
    if table.values.rank != 2 or axis != 0:
        return "only the rows of a matrix are looked up as they are"
    return table.transposed().narrow_obstacle()


def dequantized_rows(table: QuantizedValues, rows: Expression, target: Target) -> Expression:
    """Returns the table's values at `rows`, which broadcasts along the last axis."""
    count, width = table.values.shape
    b = table.transposed()
    scales, zeros, part = b.in_parts()
    # The rows lie one after the other, unless a product needs them in its own order.
    block = block_width(count, target) if table.values.storage.is_multiplied else 1
    packed = NarrowWeights.pack(b.values, scales, zeros, block)
    bits = table.scaling.bits
    column = View.counter((width,))

    def entry(view: View, columns_each: int) -> Expression:
        code = f"{{0}} / {{2}} * {{3}} + {{0}} % {{2}} + {{1}} / {columns_each} * {{2}}"
        offset = term(code, rows, column, argument(block), argument(view.strides[0]), dtype=INT32)
        return lookup(view.at(0, 0).at(0, 0).at(0, 0), offset)

    code = f"{{0}} >> {{1}} % {32 // bits} * {bits} & {(1 << bits) - 1}"
    value = term(code, entry(packed.quantized, 32 // bits), column, dtype=INT32)
    zero = as_float(entry(packed.zeros, part)) if packed.zeros else literal(1 << bits - 1)
    return term("((real){0} - {1}) * {2}", value, zero, entry(packed.scales, part))
