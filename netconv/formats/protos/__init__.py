"""ONNX files as protobuf messages, before they become a Model."""
