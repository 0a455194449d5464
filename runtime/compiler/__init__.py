"""Turns a model into a plan. It needs no OpenCL driver."""
