"""Each operator's lowering, in a file named as the one that has its record."""
