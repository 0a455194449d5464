"""Compiles a model ahead of time."""
