"""The kernels that serve both families."""
