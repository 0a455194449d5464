"""Detectors with their non-maximum suppression, as their own libraries export them. Their weights are seeded."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models import get_model

from tests.support.public_models import from_wheel, tool_beside_the_tests
from tests.support.torch_models import calibrated, export

# scikit-image's sample photographs. Its documentation credits each one.
PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "ihc.png")
_EXPORT_YOLO = """import shutil, sys, numpy, torch, ultralytics
from tests.support.torch_models import calibrated
yolo = ultralytics.YOLO("yolo11n.yaml")
head = yolo.model.model[-1]
bins = head.dfl.conv.weight.clone()
calibrated(yolo.model, torch.from_numpy(numpy.load("photographs.npy")))
head.dfl.conv.weight.data = bins
for branch in head.cv3:
    branch[-1].bias.data -= 6  # so that some hundreds of boxes pass the threshold, and not all 8,400
shutil.move(yolo.export(format="onnx", nms=sys.argv[2] == "True", simplify=False), sys.argv[1])
"""


def photographs(size=None):
    """Each is [3, height, width], between 0 and 1."""
    images = (Image.open(from_wheel("scikit-image", "0.25.2", f"skimage/data/{name}")) for name in PHOTOGRAPHS)
    images = (image.resize((size, size)) if size else image for image in images)
    return [np.ascontiguousarray(np.float32(image.convert("RGB")).transpose(2, 0, 1) / 255) for image in images]


class _OnePicture(nn.Module):
    """A picture of any size in; boxes, labels, scores and perhaps masks out."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, x):
        (found,) = self.detector([x])
        return tuple(found[key] for key in ("boxes", "scores", "labels", "masks") if key in found)


class _Scores(nn.Module):
    """The part of a detector that runs in training mode without targets."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, x):
        features = list(self.detector.backbone(x).values())
        return self.detector.head(features) if hasattr(self.detector, "head") else features


def export_torchvision(name, path, pictures=None, **options):
    torch.manual_seed(0)
    detector = get_model(name, weights_backbone=None, **options)
    pictures = np.stack(photographs(320)) if pictures is None else pictures
    calibrated(_Scores(detector), torch.from_numpy(2 * pictures - 1))
    for layer, module in detector.named_modules():
        if layer.endswith(("bbox_pred", "cls_score", "cls_logits")) and isinstance(module, nn.Conv2d | nn.Linear):
            module.weight.data *= 0.02 if "bbox" in layer else 0.2  # or boxes leave the picture, and scores saturate
    names = ["boxes", "scores", "labels", "masks"][: 3 + ("mask" in name)]
    options = {"output_names": names, "do_constant_folding": True}
    export(_OnePicture(detector).eval(), torch.from_numpy(pictures[0]), path, {1: "height", 2: "width"}, **options)


def export_yolo(path, nms=True):
    python = tool_beside_the_tests("yolo", "python", "ultralytics-opencv-headless>=8.3,<9")
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "photographs.npy"), np.stack(photographs(640)))
        settings = {"PYTHONPATH": Path(__file__).parents[2], "YOLO_CONFIG_DIR": folder, "YOLO_OFFLINE": "true"}
        settings |= {"YOLO_AUTOINSTALL": "false", "HOME": folder}
        subprocess.run([python, "-c", _EXPORT_YOLO, path, str(nms)], check=True, cwd=folder, env=settings)
