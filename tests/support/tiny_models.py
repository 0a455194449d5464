"""Models that take ONNX Runtime under a millisecond, each at batch 1. `tiny_model` makes one, or fetches it."""

import itertools
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tests.support.public_models import cached, from_wheel
from tests.support.torch_models import calibrated


class TinyModel(NamedTuple):
    path: Path
    shapes: dict  # of the inputs that are floats, with the states
    states: dict  # the output that gives each state's next value
    settings: dict  # the other inputs

    def random_inputs(self, random):
        return {name: random.standard_normal(shape, np.float32) for name, shape in self.shapes.items()} | self.settings


def mlp(*widths):
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1], nn.Softmax(-1))


def ds_cnn(channels, blocks):
    """The keyword spotter of "Hello Edge" and MLPerf Tiny, on 49 frames of 10 MFCCs."""

    def unit(inputs, *arguments, **options):
        return nn.Conv2d(inputs, channels, *arguments, **options), nn.BatchNorm2d(channels), nn.ReLU()

    layers = [*unit(1, (10, 4), 2, (5, 1))]
    for _ in range(blocks):
        layers += [*unit(channels, 3, padding=1, groups=channels), *unit(channels, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 12), nn.Softmax(-1))


class Streaming(nn.Module):
    """A recurrent layer that takes its state and gives the next, with a classifier on each frame."""

    def __init__(self, kind, features, hidden, layers=1):
        super().__init__()
        self.recurrent, self.head = kind(features, hidden, layers, batch_first=True), nn.Linear(hidden, 12)
        self.state = {name: torch.zeros(layers, 1, hidden) for name in ("hc" if kind is nn.LSTM else "h")}

    def forward(self, x, *state):
        y, state = self.recurrent(x, state if len(state) > 1 else state[0])
        return self.head(y).softmax(-1), state


# Each module, and the shape of its input.
_MODULES = {
    "mlp_64": (lambda: mlp(64, 128, 64, 10), (1, 64)),
    "mlp_784": (lambda: mlp(784, 512, 256, 10), (1, 784)),
    "lstm_128": (lambda: Streaming(nn.LSTM, 40, 128), (1, 1, 40)),
    "lstm_2x256": (lambda: Streaming(nn.LSTM, 80, 256, 2), (1, 1, 80)),
    "lstm_64_32_frames": (lambda: Streaming(nn.LSTM, 40, 64), (1, 32, 40)),
    "gru_128": (lambda: Streaming(nn.GRU, 40, 128), (1, 1, 40)),
    "gru_2x128_49_frames": (lambda: Streaming(nn.GRU, 10, 128, 2), (1, 49, 10)),
    "ds_cnn_s": (lambda: ds_cnn(64, 4), (1, 1, 49, 10)),
    "ds_cnn_l": (lambda: ds_cnn(276, 5), (1, 1, 49, 10)),
}
NAMES = (*_MODULES, "silero_vad")


def tiny_model(name):
    if name == "silero_vad":
        member = "silero_vad/data/silero_vad.onnx"
        path = cached(name, lambda path: path.write_bytes(from_wheel("silero-vad", "6.3", member).read()))
        return TinyModel(path, {"input": (1, 576), "state": (2, 1, 128)}, {"state": "stateN"}, {"sr": np.array(16_000)})
    torch.manual_seed(0)
    make, shape = _MODULES[name]
    module, x = make(), torch.randn(shape)
    state = getattr(module, "state", {})
    states = {each: f"next_{each}" for each in state}

    def export(path):
        ready = module.eval() if state else calibrated(module, torch.randn(8, *shape[1:]))
        names = {"input_names": ["x", *states], "output_names": ["y", *states.values()]}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(ready, (x, *state.values()), path, dynamo=False, opset_version=17, **names)

    shapes = {"x": shape} | {each: tuple(zeros.shape) for each, zeros in state.items()}
    return TinyModel(cached(f"tiny_{name}", export), shapes, states, {})
