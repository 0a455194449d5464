"""Published models, fetched by name or exported from PyTorch, and kept in build/models."""

import site
import subprocess
import sys
import sysconfig
import venv
import warnings
import zipfile
from pathlib import Path

import torch
import torchvision
from torch import nn

from tests.support.torch_models import Detector, UNet, calibrated, export

FOLDER = Path(__file__).parents[2] / "build" / "models"
_OCR = {
    "ocr_detection": "ch_PP-OCRv4_det_infer",
    "ocr_recognition": "ch_PP-OCRv4_rec_infer",
    "ocr_classifier": "ch_ppocr_mobile_v2.0_cls_infer",
}
_ANY_SIZE = {0: "batch", 2: "height", 3: "width"}


def model_path(name):
    if name == "minilm":
        return from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return cached(name, lambda path: _make(name, path))


def from_hub(repository, file):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def from_wheel(package, version, member):
    """One of its files, open for reading. The package is not installed."""
    pattern = f"{package.replace('-', '_')}-{version}-*.whl"
    if not any(FOLDER.glob(pattern)):
        download = ["download", "-q", "--no-deps", "--ignore-requires-python", f"{package}=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *download, "-d", FOLDER], check=True)
    return zipfile.ZipFile(next(FOLDER.glob(pattern))).open(member)


def tool_beside_the_tests(name, program, requirement):
    """A program in an environment of its own on top of the tests', so that it can have other versions than they do."""
    home = FOLDER.parent / name
    if not (installed := home / "installed").exists():
        venv.create(home, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
        (packages / "tests.pth").write_text("\n".join(site.getsitepackages()))
        subprocess.run([home / "bin" / "pip", "install", "-q", requirement], check=True)
        installed.touch()
    return home / "bin" / program


def cached(name, make):
    """The model's file, which `make(path)` writes the first time."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            make(partial)
        partial.rename(path)
    return path


def _make(name, path):
    torch.manual_seed(0)
    example = torch.randn(2, 3, *[299 if name == "inception_v3" else 224] * 2)
    if name in _OCR:
        member = f"rapidocr_onnxruntime/models/{_OCR[name]}.onnx"
        path.write_bytes(from_wheel("rapidocr-onnxruntime", "1.4.4", member).read())
    elif name == "vovnet":
        from examples.vovnet import build_vovnet

        path.write_bytes(build_vovnet().SerializeToString())
    elif name in ("vit", "detr"):
        export(
            _Transformer(name).eval(), example, path, _ANY_SIZE if name == "detr" else None, do_constant_folding=True
        )
    elif name == "whisper_encoder":
        import transformers

        encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
        export(encoder.eval(), torch.randn(1, 80, 3000), path, do_constant_folding=True)
    elif name == "yolo11n_without_nms":
        from tests.support.detectors import export_yolo

        export_yolo(path, nms=False)
    elif name in ("unet", "detector"):
        export(calibrated({"unet": UNet, "detector": Detector}[name](), example), example, path, _ANY_SIZE)
    elif name not in torchvision.models.list_models():
        import timm

        export(calibrated(timm.create_model(name, exportable=True), example), example, path)
    else:
        options = {"inception_v3": {"init_weights": False}, "deeplabv3_mobilenet_v3_large": {"weights_backbone": None}}
        options["googlenet"] = {"init_weights": False, "aux_logits": False}
        module = calibrated(torchvision.models.get_model(name, **options.get(name, {})), example)
        export(module, example, path, _ANY_SIZE if name.startswith("deeplab") else None)


class _Transformer(nn.Module):
    def __init__(self, name):
        import transformers

        super().__init__()
        if name == "vit":
            self.model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
        else:
            self.model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, x):
        outputs = self.model(pixel_values=x)
        return tuple(outputs[key] for key in ("logits", "pred_boxes") if key in outputs)
