"""The pass that decomposes ONNX Runtime's own operators into standard ones."""
