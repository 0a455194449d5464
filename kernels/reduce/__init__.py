"""Reductions, normalizations and running sums."""
