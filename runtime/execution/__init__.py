"""A schedule on a device: built, allocated, run and timed."""
