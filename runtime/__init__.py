"""Runs models on OpenCL devices. Only `devices`, `programs`, `plan` and `session` need a driver."""
