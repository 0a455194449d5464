"""Sizes as expressions, so that one plan serves many input shapes."""
