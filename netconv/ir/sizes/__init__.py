"""Sizes as expressions, so that one specialization serves many input shapes."""
