"""The kernels that are written for GPUs."""
