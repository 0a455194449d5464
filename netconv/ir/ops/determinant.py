"""Det."""

from netconv.ir.ops.record import Operator, by_reference

OPERATORS = [Operator("Det", evaluate=by_reference)]
