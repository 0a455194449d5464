"""PyTorch networks whose outputs are worth comparing, and their export."""

import functools
import itertools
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


def _unit(inputs, outputs, size=3, stride=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        pairs = list(itertools.pairwise((3, *widths)))
        self.down = nn.ModuleList(nn.Sequential(_unit(a, b), _unit(b, b)) for a, b in pairs)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs[:0:-1])
        self.up = nn.ModuleList(nn.Sequential(_unit(2 * a, a), _unit(a, a)) for a, _ in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, grow(x)], 1))
        return self.head(x)


class Detector(nn.Module):
    """In YOLO's style: split stages, pyramid pooling, an upsampling neck, and boxes decoded on a grid."""

    BINS, CLASSES = 8, 5

    def __init__(self):
        super().__init__()
        unit = functools.partial(_unit, activation=nn.SiLU)
        self.stem = nn.Sequential(unit(3, 16, stride=2), unit(16, 32, stride=2), unit(32, 48, stride=2))
        self.bottleneck, self.merge = nn.Sequential(unit(24, 24), unit(24, 24)), unit(72, 48, 1)
        self.down, self.pyramid, self.neck = unit(48, 64, stride=2), unit(256, 64, 1), unit(112, 48)
        self.heads = nn.ModuleList(nn.Conv2d(width, 4 * self.BINS + self.CLASSES, 1) for width in (48, 64))

    def forward(self, x):
        halves = self.stem(x).chunk(2, 1)
        fine = self.merge(torch.cat([*halves, halves[1] + self.bottleneck(halves[1])], 1))
        pooled = [self.down(fine)]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.pyramid(torch.cat(pooled, 1))
        fine = self.neck(torch.cat([nn.functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        levels = zip(self.heads, (fine, coarse), (8, 16), strict=True)
        return torch.cat([self.decode(head(features), stride) for head, features, stride in levels], 2)

    def decode(self, raw, stride):
        batch, _, height, width = raw.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centers = torch.stack([columns, rows]).flatten(1) + 0.5
        bins, scores = raw.flatten(2).split([4 * self.BINS, self.CLASSES], 1)
        distances = (bins.view(batch, 4, self.BINS, -1).softmax(2) * torch.arange(self.BINS)[:, None]).sum(2)
        return torch.cat(
            [(centers - distances[:, :2]) * stride, (centers + distances[:, 2:]) * stride, scores.sigmoid()], 1
        )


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


def notices(caplog):
    """netconv's messages, without the traces that PyTorch gives pytest during an export."""
    return [record.getMessage() for record in caplog.records if record.name.startswith("netconv")]
