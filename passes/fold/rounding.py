"""Tells when moving an offset into a sum changes the result by more than rounding usually does."""

import numpy as np

from netconv.ir.types import Array

# An offset this many times a sum takes half of float32's 24 bits from it.
_SWAMPING = 2.0**12
# A channel that is all but dead counts as this share of the strongest, as it does in validation.
_WEAKEST_SHARE = 1e-2


def swamps(offsets: Array, gains: Array) -> bool:
    """Tells whether an offset is far larger than its sum. `gains` has the norm of each output channel's weights."""
    strongest = gains.max(initial=0)
    return bool(strongest and (abs(offsets) > _SWAMPING * np.maximum(gains, _WEAKEST_SHARE * strongest)).any())
