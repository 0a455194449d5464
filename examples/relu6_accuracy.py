"""Shows what replacing ReLU6 by ReLU costs a trained classifier, and finds the layers that must keep it.

pip install torch scikit-learn
python -m examples.relu6_accuracy build/digits

It leaves digits.onnx and a folder of held-out images there. train_digits.py credits the images.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import netconv

HELD_OUT, STEPS = 357, 150


def trained(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    """Its second BatchNorm starts with large scales, so that the network learns to rely on that layer's limit of 6."""
    torch.manual_seed(0)
    layers = []
    for inputs, scale in ((1, 0.5), (16, 12.0), (16, 0.5)):
        layers += [nn.Conv2d(inputs, 16, 3), norm := nn.BatchNorm2d(16), nn.ReLU6()]
        nn.init.constant_(norm.weight, scale)
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for batch in torch.randint(len(images), (STEPS, 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(images[batch]), labels[batch]).backward()
        optimizer.step()
    return module.eval()


def main(folder: Path) -> list:
    digits = load_digits()
    pixels = np.uint8(digits.images * 255 / 16)
    for number, (image, label) in enumerate(zip(pixels[:HELD_OUT], digits.target, strict=False)):
        (folder / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "images" / str(label) / f"{number}.png")
    images = torch.tensor(pixels[HELD_OUT:, None]) / 255
    module, source = trained(images, torch.tensor(digits.target[HELD_OUT:])), folder / "digits.onnx"
    with warnings.catch_warnings(action="ignore"):  # that this exporter is the older one
        torch.onnx.export(module, (images[:1],), source, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})

    results = []
    for replaced in (False, True):
        model = netconv.convert(source, relu6_to_relu=replaced)
        results.append(netconv.validate(model, inputs=folder / "images", batch=64, blame=True))
        accuracy = results[-1].accuracy
        print(f"With {'ReLU' if replaced else 'ReLU6'}: top-1 {accuracy.top1:.1%}, top-5 {accuracy.top5:.1%}.")
    if blame := results[-1].blame:
        print(f"This keeps the accuracy:\n{blame.command}")
    return results


if __name__ == "__main__":
    main(Path(sys.argv[1]))
