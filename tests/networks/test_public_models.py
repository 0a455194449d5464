"""Models that people really have, each at two sizes from one converted file."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

import netconv
from netconv.runtime.device.devices import find_device
from tests.support.graphs import assert_close
from tests.support.public_models import model_path

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
CLASSIFIER = ("x=1,3,224,224", "x=3,3,224,224")
ANY_SIZE = ("x=1,3,224,224", "x=2,3,96,160")
SHAPES = {
    "unet": ANY_SIZE,
    "detector": ANY_SIZE,
    "shufflenet_v2_x1_0": CLASSIFIER,
    "mobilenet_v3_small": CLASSIFIER,
    "efficientnet_b0": CLASSIFIER,
    "inception_v3": ("x=1,3,299,299", "x=2,3,299,299"),
    "deeplabv3_mobilenet_v3_large": ("x=1,3,224,224", "x=2,3,131,177"),
    "minilm": ("input_ids=1,128", "input_ids=3,17"),
    "vit": CLASSIFIER,
    "detr": ("x=1,3,480,640", "x=2,3,333,250"),
    "ocr_recognition": ("x=1,3,48,320", "x=3,3,48,173"),
    "ocr_classifier": ("x=1,3,48,192", "x=4,3,48,100"),
}
QUICK = ("unet", "detector")


def validate(cli, converted, record, *flags):
    for output in cli("validate", converted, "--json", *flags).json["references"][0]["outputs"]:
        record("max_error", output["max_error"])


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in SHAPES])
def test_two_shapes_from_one_file(name, tmp_path, cli, record_property):
    cli("convert", model_path(name), "-o", tmp_path / "m.json")
    for shape in SHAPES[name]:
        validate(cli, tmp_path / "m.json", record_property, "--input-shape", shape)


@pytest.mark.slow
def test_text_detection_on_a_picture_of_text(tmp_path, cli, record_property):
    """On noise its output is saturated, and proves nothing."""
    picture = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(picture).text((30, 60), "Never a silent\nwrong answer", "black", font_size=70)
    picture.save(tmp_path / "text.png")
    cli("convert", model_path("ocr_detection"), "-o", tmp_path / "m.json")
    for size in ("480,640", "224,352"):
        flags = ["--input", tmp_path / "text.png", "--resize", size, "--mean", 0.5, "--std", 0.5]
        validate(cli, tmp_path / "m.json", record_property, *flags)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_light_models(path, tmp_path, cli, record_property):
    cli("convert", path, "-o", tmp_path / "m.json")
    validate(cli, tmp_path / "m.json", record_property)
    # Their weights are all alike, and so are their class scores: the layer before the softmax says more.
    softmaxes = [node for node in onnx.load(path).graph.node if node.op_type == "Softmax"]
    for node in softmaxes:
        cli("convert", path, "-o", tmp_path / "m.json", "--outputs", node.input[0])
        validate(cli, tmp_path / "m.json", record_property, "--batch", 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "ocr_recognition"])
@pytest.mark.merges(False)
def test_unseen_sizes_build_few_programs(name, record_property):
    def feeds(size):
        if name == "minilm":
            return dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((1, size), np.int64))
        return {"x": np.ones((1, 3, 48, 16 + 7 * size), np.float32)}

    session, programs = netconv.Session(netconv.convert(model_path(name))), find_device().programs
    first = session.run(feeds(128))
    before = programs.loaded
    for size in range(2, 252, 5):
        session.run(feeds(size))
    record_property("new_programs", programs.loaded - before)
    assert programs.loaded - before <= 10
    for output, again in zip(first.values(), session.run(feeds(128)).values(), strict=True):
        assert_close(again, output, 0)
