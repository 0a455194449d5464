"""The bits with which a kernel reports on the values that it has met. Each launch has one integer for them."""

OVERFLOWED = 1  # a value is too large for the half precision that it is stored in
KEPT = 2  # some value kept its precision when it was stored as half
LOST = 4  # some value was too small for half precision
FAILED = 8  # a check failed, such as that of an index's range
MIXED = 16  # an outlier has reached outputs that do not depend on it
