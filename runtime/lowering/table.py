"""Every operator that runs on the device."""

from netconv.runtime.lowering import convolution, copies, elementwise, pooling, products, reductions, views
from netconv.runtime.lowering.builder import Lowering

LOWERINGS: dict[str, Lowering] = {
    op: lowering
    for module in (convolution, copies, elementwise, pooling, products, reductions, views)
    for op, lowering in module.LOWERINGS.items()
}
