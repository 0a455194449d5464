"""Whole models as plans: each passes `validate`, and the C program gives the bits of Python's session."""

import subprocess

import numpy as np
import pytest
from PIL import Image

import netconv
from tests.support.c_runner import LIBRARY_SOURCES, ROOT, build, netconv_run, run_program
from tests.support.detectors import photographs
from tests.support.optimum_models import exported
from tests.support.public_models import from_wheel, model_path
from tests.support.real_inputs import real_inputs
from tests.support.round_trips import assert_same_bits
from tests.support.shipped_models import shipped_feeds, shipped_path

pytestmark = pytest.mark.slow
BOTH_FAMILIES = pytest.mark.parametrize("family", ["cpu", "gpu"])
DECODER = {"input_shape": {"sequence_length": (1, 64), "past_sequence_length": (0, 256)}, "state": "auto"}


@pytest.fixture
def plan(tmp_path):
    yield tmp_path / "m.plan"
    (tmp_path / "m.plan").unlink(missing_ok=True)  # they are large


def check(plan, runs, validated):
    session = netconv.Session(plan)
    assert_same_bits(run_program(plan, runs, plan.parent, "--check"), [[*session.run(each).values()] for each in runs])
    for inputs in validated:
        result = netconv.validate(plan, inputs=inputs)
        assert result, result


@BOTH_FAMILIES
@pytest.mark.parametrize("name", ["alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2", "resnet18_qdq"])
def test_classifiers(name, family, device, plan):
    source = shipped_path(name) if name.endswith("qdq") else model_path(name)
    assert netconv.compile(source, plan, kernel_family=family, device=device.index).is_validated
    check(plan, [{"x": (picture[None] - 0.45) / 0.225} for picture in photographs(224)[:2]], [None])


@BOTH_FAMILIES
def test_minilm_at_every_length(family, device, plan):
    sizes = {"sequence_length": (1, 256)}
    netconv.compile(model_path("minilm"), plan, input_shape=sizes, kernel_family=family, device=device.index)
    runs = []
    for length in range(1, 257):
        ids = np.random.default_rng(length).integers(1000, 20000, (1, length))
        runs.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
    check(plan, runs, [runs[0], runs[1], runs[-1]])


@BOTH_FAMILIES
def test_text_detection_from_64_to_960(family, device, plan):
    sizes = {"x": [1, 3, (64, 960), (64, 960)]}
    netconv.compile(model_path("ocr_detection"), plan, input_shape=sizes, kernel_family=family, device=device.index)
    page = Image.open(from_wheel("scikit-image", "0.25.2", "skimage/data/page.png")).convert("RGB")
    runs = [
        {"x": np.asarray(page.resize((width, height)), "f").transpose(2, 0, 1)[None] / 127.5 - 1}
        for height, width in [(192, 384), (64, 64), (960, 960), (64, 960), (928, 64), (96, 128), (125, 61 + 32)]
    ]
    check(plan, runs, [runs[0], runs[5]])


@BOTH_FAMILIES
def test_ssdlite_with_its_suppression(family, device, plan):
    sizes = {"x": [3, (200, 640), (200, 640)]}
    netconv.compile(shipped_path("ssdlite320"), plan, input_shape=sizes, kernel_family=family, device=device.index)
    runs = [feeds for feeds in real_inputs("ssdlite320") if max(feeds["x"].shape) <= 640][:3]
    check(plan, [*runs, {"x": np.zeros((3, 320, 320), "f")}], runs[:1])


@BOTH_FAMILIES
def test_smollm2_decodes_128_tokens(family, device, plan):
    netconv.compile(exported("smollm2") / "model.onnx", plan, **DECODER, kernel_family=family, device=device.index)
    session, runs, expected = netconv.Session(plan), [], []
    tokens, past = np.random.default_rng(0).integers(300, 5000, (1, 9)), 0
    for _ in range(128):
        total = past + tokens.shape[1]
        mask, positions = np.ones((1, total), np.int64), np.arange(past, total)[None]
        runs.append({"input_ids": tokens, "attention_mask": mask, "position_ids": positions})
        expected.append([logits := session.run(runs[-1])["logits"]])
        tokens, past = logits[:, -1:].argmax(-1), total
    assert_same_bits(run_program(plan, runs, plan.parent), expected)
    assert netconv.validate(plan, input_shape={"sequence_length": 1, "past_sequence_length": 130})


@pytest.mark.parametrize("name", ["yolo11n", "faster_rcnn"])
def test_other_detectors(name, plan):
    pictures = photographs(640 if name == "yolo11n" else 320)[:3]
    runs = [{"images": picture[None]} if name == "yolo11n" else {"x": picture} for picture in pictures]
    shapes = {key: array.shape for key, array in runs[0].items()}
    netconv.compile(shipped_path(name), plan, input_shape=shapes, inputs=runs[0])
    check(plan, runs, runs[1:2])


def test_a_merged_decoder_with_its_branch(plan):
    runs = shipped_feeds("whisper_decoder")
    sizes = {"decoder_sequence_length": (1, 8), "past_decoder_sequence_length": (0, 16)}
    sizes |= {"encoder_sequence_length / 2": 1500, "encoder_sequence_length_out": (0, 1500, 1500)}
    netconv.compile(shipped_path("whisper_decoder"), plan, input_shape=sizes, batch=(1, 2), inputs=runs[0])
    check(plan, runs, runs[1:])


def test_speech_whose_length_depends_on_data(plan):
    runs = shipped_feeds("piper")
    netconv.compile(shipped_path("piper"), plan, input_shape={"phonemes": (8, 128)}, inputs=runs[0])
    check(plan, runs, runs[:1])


def example(name):
    return build([ROOT / "examples" / "c" / f"{name}.c", *LIBRARY_SOURCES], "-O2")


def test_the_example_classifies_a_photograph(plan, tmp_path):
    netconv.compile(shipped_path("resnet18_qdq"), plan)
    Image.open(from_wheel("scikit-image", "0.25.2", "skimage/data/chelsea.png")).save(tmp_path / "cat.ppm")
    (tmp_path / "labels.txt").write_text("\n".join("cat" if 281 <= n <= 285 else "other" for n in range(1000)))
    printed = netconv_run(plan, tmp_path / "cat.ppm", tmp_path / "labels.txt", executable=example("classify")).stdout
    assert printed.splitlines()[0].endswith(" cat")


def test_the_example_answers_a_question(plan):
    netconv.compile((folder := exported("smollm2")) / "model.onnx", plan, **DECODER, check=False)
    command = [example("generate"), plan, folder / "vocab.json", "What is the capital of France?"]
    assert "Paris" in subprocess.check_output(command, text=True)
