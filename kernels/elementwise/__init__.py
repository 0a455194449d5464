"""Elementwise work, copies and transposes."""
