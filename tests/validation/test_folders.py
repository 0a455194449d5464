"""`validate` on a folder, and the preprocessing of photographs."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

import netconv
from netconv.data.images import ImageOptions, read_images
from netconv.ir.types import FLOAT32, TensorType
from tests.support.detectors import PHOTOGRAPHS
from tests.support.graphs import make_model
from tests.support.public_models import from_wheel
from tests.support.torch_models import export

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Prints a command's peak MiB. A child's peak starts at its parent's, so a small process stands between.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"""


def as_torchvision(path, resize, crop):
    steps = [transforms.Resize(resize), transforms.CenterCrop(crop), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])(Image.open(path).convert("RGB"))[None]


@given(height=st.integers(3, 60), width=st.integers(3, 60), crop=st.integers(1, 20), margin=st.integers(0, 9))
def test_resizing_and_cropping_follow_torchvision(height, width, crop, margin, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "picture.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)).save(path)
    ours = read_images([path], TensorType(FLOAT32, (1, 3, None, None)), ImageOptions.of(crop + margin, crop, MEAN, STD))
    np.testing.assert_allclose(ours, as_torchvision(path, crop + margin, crop), atol=1e-6)


def scores_folder(root, items):
    """The model's scores are its inputs, limited to 6."""
    for name, scores in items.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / name, np.float32(np.pad(scores, (0, 7 - len(scores)))))
    return root


def limiting(batch="N", **options):
    source = make_model(f"(float[{batch},7] x) => (float[{batch},7] y)", "y = Clip(x, low, high)", low=0.0, high=6.0)
    return netconv.convert(source, **options)


@pytest.mark.parametrize(("declared", "batch"), [("N", None), ("N", 3), (3, None), (2, 4)])
def test_counts_accuracy_and_the_worst_file(declared, batch, tmp_path):
    items = {"0/a": [3, 1], "0/deeper/b": [7, 9], "1/c": [6.5, 7], "6/d": [6, 5, 4, 3, 2, 1], "2/e": [3, 2, 1]}
    folder = scores_folder(tmp_path, items)
    correct = netconv.validate(limiting(declared), inputs=folder, batch=batch)
    assert (correct.passed, correct.folder.files, correct.folder.failed, correct.folder.top1_agreement) == (
        True,
        5,
        0,
        1,
    )
    result = netconv.validate(limiting(declared, relu6_to_relu=True), inputs=folder, batch=batch)
    assert (result.passed, result.folder.failed, result.folder.top1_agreement) == (False, 2, 3 / 5)
    assert result.folder.worst_file == str(folder / "0/deeper/b.npy")
    assert result.references[0].outputs[0].max_error == pytest.approx(0.5)
    assert vars(result.accuracy) == {"items": 5, "top1": 0.4, "top5": 0.8, "reference_top1": 0.4, "reference_top5": 0.8}


@pytest.mark.parametrize(
    ("body", "items"),
    [
        ("c = Clip(x, low, high) y = Transpose(c)", {"a": [1], "b": [1, 1, 1, 1, 99]}),
        ("c = Clip(x, low, high) n = Min(x, low) y = Add(c, n)", {"a": [-9000] * 7, "b": [6.5, 1]}),
    ],
    ids=["the batch is not first", "another file's scale"],
)
def test_a_batch_hides_no_mismatch(body, items, tmp_path):
    model = netconv.convert(make_model("(float[N,7] x) => (float[] y)", body, low=0.0, high=6.0), relu6_to_relu=True)
    result = netconv.validate(model, inputs=scores_folder(tmp_path, items), batch=2)
    assert (result.passed, result.folder.failed > 0) == (False, True)


def test_a_bad_file_in_a_batch_is_named(tmp_path):
    np.save(scores_folder(tmp_path, {"a": [1], "c": [1]}) / "b.npy", np.zeros(7, np.uint8))
    with pytest.raises(netconv.NetconvError, match=r"b\.npy: the input 'x' is uint8"):
        netconv.validate(limiting(), inputs=tmp_path, batch=3)


def test_classes_that_count_from_1_beside_other_folders(tmp_path):
    folder = scores_folder(tmp_path, {f"{n + 1}/a": np.eye(7)[n] for n in range(7)})
    (folder / "logs").mkdir()
    (folder / "logs" / "run.txt").touch()
    assert netconv.validate(limiting(), inputs=folder).accuracy.top1 == 1
    rows = make_model("(float[N,7] x) => (float[] y)", "y = Concat<axis=0>(x, x)")
    assert netconv.validate(rows, inputs=folder, batch=3).accuracy is None


def test_subfolders_that_need_labels(tmp_path, cli):
    folder = scores_folder(tmp_path / "data", {"n02/a": [1, 2], "n07/b": [1, 2]})
    onnx.save(make_model("(float[N,7] x) => (float[N,7] y)", "y = Relu(x)"), model := tmp_path / "m.onnx")
    unlabelled = cli("validate", model, "--input", folder, "--json")
    assert (unlabelled.json["accuracy"], "--labels" in unlabelled.err) == (None, True)
    (labels := tmp_path / "labels.txt").write_text("".join(f"n0{n} a thing, number {n}\r\n" for n in range(1, 8)))
    assert cli("validate", model, "--input", folder, "--labels", labels, "--json").json["accuracy"]["top1"] == 0.5
    assert "50.00%" in cli("validate", model, "--input", folder, "--labels", labels).out
    labels.write_text("a\n" * 7)
    assert "'n02'" in cli("validate", model, "--input", folder, "--labels", labels, status=2).err


def test_blame_fixes_every_file_and_not_only_the_worst(tmp_path):
    body = "a = Clip(x, low, high) n = Neg(x) b = Clip(n, low, high) y = Sub(a, b)"
    source = make_model("(float[N,7] x) => (float[N,7] y)", body, low=0.0, high=6.0)
    folder = scores_folder(tmp_path, {"a": [20], "b": [-7], "c": [1]})
    blame = netconv.validate(netconv.convert(source, relu6_to_relu=True), inputs=folder, blame=True).blame
    assert {rewrite["layer"] for rewrite in blame.rewrites} == {"a", "b"}
    assert blame.command.startswith("netconv convert model.onnx ")


@pytest.mark.slow
def test_pretrained_resnet18_sees_photographs_as_torchvision_does(tmp_path):
    import timm

    module, truths = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), []
    for name in PHOTOGRAPHS:
        (path := tmp_path / name).write_bytes(from_wheel("scikit-image", "0.25.2", f"skimage/data/{name}").read())
        expected = as_torchvision(path, 256, 224)
        ours = read_images([path], TensorType(FLOAT32, (1, 3, 224, 224)), ImageOptions.of(256, 224, MEAN, STD))
        np.testing.assert_allclose(ours, expected, atol=1e-6)
        truths.append(tmp_path / "classes" / str(module(expected).argmax().item()))
        truths[-1].mkdir(parents=True, exist_ok=True)
        path.rename(truths[-1] / name)
    source = export(module, torch.zeros(2, 3, 224, 224), tmp_path / "m.onnx")
    result = netconv.validate(
        source, torch=module, inputs=tmp_path / "classes", resize=256, crop=224, mean=MEAN, std=STD
    )
    assert (result.passed, result.accuracy.items, result.accuracy.top1) == (True, len(PHOTOGRAPHS), 1)


@pytest.mark.slow
def test_10_000_images_take_the_memory_of_100(tmp_path):
    body = "c = Conv<strides=[4,4]>(x, w) y = Flatten(c)"
    onnx.save(make_model("(float[N,3,64,64] x) => (float[N,4096] y)", body, w=(16, 3, 4, 4)), tmp_path / "m.onnx")
    random, peaks = np.random.default_rng(0), []
    for count in (100, 10_000):
        for number in range(count):
            (folder := tmp_path / str(count) / str(number % 10)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (20, 24, 3), np.uint8)).save(folder / f"{number}.png")
        command = [sys.executable, "-m", "netconv", "validate", tmp_path / "m.onnx", "--input", folder.parent]
        if not peaks:
            subprocess.run(command, check=True, capture_output=True)  # fills the program cache
        peaks.append(int(subprocess.check_output([sys.executable, "-c", MEASURE, *command])))
    print(f"{peaks} MiB")
    assert peaks[1] < 1.1 * peaks[0]
