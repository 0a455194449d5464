"""Seeded inputs, of which an engine takes the next in each call."""

import numpy as np
import onnx


def images(path, batch=1, shape=(3, 224, 224)):
    """Noise for the model's first input. A large batch is varied in itself, and so two of them are enough."""
    name = onnx.load(path).graph.input[0].name
    random = np.random.default_rng(0)
    return [{name: random.standard_normal((batch, *shape), np.float32)} for _ in range(4 if batch == 1 else 2)]


def sentences(lengths):
    """For MiniLM."""
    random = np.random.default_rng(0)
    rows = (random.integers(2000, 20000, (1, length)) for length in lengths)
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)} for ids in rows
    ]


def text_lines(widths):
    """For PP-OCR's recognition."""
    random = np.random.default_rng(0)
    return [{"x": random.standard_normal((1, 3, 48, width), np.float32)} for width in widths]
