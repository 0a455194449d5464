"""Spells out the operators of other domains."""
