"""The public classes and functions that use several workflows. The commands share their code."""
