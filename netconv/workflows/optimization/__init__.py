"""Searches for the fastest or the smallest conversion whose loss is within a budget."""
