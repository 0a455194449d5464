"""GridSample."""

from netconv.ir.ops.record import Batch, Operator

OPERATORS = [Operator("GridSample", batch=Batch.EVERY_INPUT)]
