"""PyTorch's modules and exported programs, as sources. PyTorch's own exporter translates them into ONNX."""
