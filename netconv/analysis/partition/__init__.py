"""Partitions a model into segments, wherever a size or a branch depends on data."""
