"""Cuts a model wherever a size or a branch depends on data."""
