"""OpenCL itself: drivers, devices, and the cache of built programs."""
