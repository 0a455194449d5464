"""PyTorch networks whose outputs are worth comparing, and their export."""

import warnings

import torch
from torch import nn


class SmallNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6())
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 5))

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([x, torch.relu(self.branch(x) + x)], 1))


def small_network():
    return SmallNetwork()


def calibrated(module, example):
    """A fresh network's outputs are tiny or constant. This gives it real statistics, scales and biases."""
    torch.manual_seed(0)
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.uniform_(-0.2, 0.6)
            elif isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                if layer.bias is not None:
                    layer.bias.normal_(0, 0.1)
        module.train()(example)
    return module.eval()


def export(module, example, path, dynamic_axes=None, **options):
    """By the TorchScript exporter, with a dynamic batch and with BatchNorm left in."""
    options = {"opset_version": 17, "do_constant_folding": False} | options
    axes = {"x": dynamic_axes or {0: "batch"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (example,), path, dynamo=False, input_names=["x"], dynamic_axes=axes, **options)
    return path
