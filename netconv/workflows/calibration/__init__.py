"""Runs a float model on sample inputs, to gather what the quantizing passes need."""
