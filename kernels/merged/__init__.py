"""One launch that does the work of several, for CPUs."""
