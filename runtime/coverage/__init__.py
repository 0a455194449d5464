"""Finds the specializations that a range of sizes needs, by running a plan on shapes alone. It needs no driver."""
