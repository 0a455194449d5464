"""Turns each operator into views and kernel problems."""
