"""The first-run check, which compares each new program on a GPU driver with the plain kernels."""
