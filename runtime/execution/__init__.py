"""Runs a plan on a device. It imports neither the compiler nor onnx."""
