"""ONNX, in and out. Opset differences end here."""
