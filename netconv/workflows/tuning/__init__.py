"""Searches for the fastest kernels on the device at hand."""
