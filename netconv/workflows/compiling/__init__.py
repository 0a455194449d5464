"""Compiles a model ahead of time, and writes out the C runner."""
