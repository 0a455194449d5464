"""Compares a converted model with PyTorch and with its source."""
