"""Fashion-MNIST, from Debian's dataset-fashion-mnist, and small networks that are trained on it.

The images are by Zalando Research, under the MIT licence.
"""

import gzip
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn

from tests.support.public_models import cached
from tests.support.torch_models import export

_HOME = Path("/usr/share/datasets/fashion-mnist")
NETWORKS = ("fashion_mobile", "fashion_resnet", "fashion_vit")


def labelled_images(part):
    """Returns the pictures of "train" or "t10k" as [count, 28, 28] bytes, and their classes."""
    pixels = gzip.decompress((_HOME / f"{part}-images-idx3-ubyte.gz").read_bytes())
    classes = gzip.decompress((_HOME / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(classes, np.uint8, offset=8)


def as_input(pictures):
    return np.float32(pictures[:, None]) / 255


def write_labelled_folder(folder, pictures, classes):
    for number, (picture, label) in enumerate(zip(pictures, classes, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / str(label) / f"{number:05}.png")
    return folder


def _mobile():
    """MobileNetV3, with its hard-swish and squeeze-and-excitation. Its first layer keeps the small picture's size."""
    network = torchvision.models.mobilenet_v3_small(num_classes=10)
    network.features[0][0] = nn.Conv2d(1, 16, 3, padding=1, bias=False)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.1  # its own is too slow for a short training
    return network


def _resnet():
    def block(inputs, outputs):
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
        basic = torchvision.models.resnet.BasicBlock
        return basic(inputs, outputs, 2, shortcut), basic(outputs, outputs)

    stem = nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(
        *stem, *block(16, 32), *block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )


def _vit():
    from timm.models import VisionTransformer

    return VisionTransformer(28, 7, 1, 10, embed_dim=96, depth=4, num_heads=3)


def trained_path(name):
    return cached(name, lambda path: export(_trained(name), torch.zeros(2, 1, 28, 28), path))


def _trained(name, batch=128):
    """Trains for one epoch."""
    torch.manual_seed(0)
    network = dict(zip(NETWORKS, (_mobile, _resnet, _vit), strict=True))[name]()
    pictures, classes = labelled_images("train")
    images, targets = torch.from_numpy(as_input(pictures)), torch.from_numpy(np.int64(classes))
    batches = torch.randperm(len(images)).split(batch)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches))
    for items in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[items]), targets[items]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()
