"""The kernels that are written for CPU devices."""
