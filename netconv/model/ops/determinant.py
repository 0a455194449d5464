"""Det."""

from netconv.model.ops.record import Operator, by_reference

OPERATORS = [Operator("Det", evaluate=by_reference)]
