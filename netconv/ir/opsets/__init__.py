"""Moves operators between opsets. In a model they have the form of opset 21 or later, whatever the files have."""
