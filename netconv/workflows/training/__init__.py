"""The training step, as a model like any other."""
