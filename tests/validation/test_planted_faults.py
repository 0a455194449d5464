"""`validate` passes a model, and fails it with any planted fault that moves an output by 5% or more.

ONNX Runtime and PyTorch measure how far a fault moves the outputs, so netconv has no say in which faults count.
"""

import copy
import itertools
import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import netconv
from netconv.workflows.training import backward
from netconv.workflows.training.step import RATE
from tests.support.graphs import edit_weights, make_model, run_onnxruntime
from tests.support.quantized_models import quantize_static
from tests.support.seeds import seeds
from tests.support.torch_models import export

SEEDS = seeds(1, 10)
LEAST_CHANGE = 0.05
CLASSES = 12
NETWORK = """
c = Conv<pads=[1,1,1,1]>(x, w0, b0) r = Relu(c) d = Conv<strides=[2,2]>(r, w1) t = Tanh(d) f = Flatten(t)
"""
HEAD = "Gemm<transB=1>(f, w2, b2)"
ENDS = {
    "float": f"y = {HEAD}",
    "masked": f"s = {HEAD} y = Where(masked, mask, s)",
    "masked by addition": f"s = {HEAD} a = Where(masked, mask, zero) y = Add(s, a)",
}


def one_row(values, random, change):
    values = values.copy()
    row = random.integers(len(values)) if values.ndim else ()
    values[row] = change(values[row])
    return values


FAULTS = {
    "negated": lambda x, random: -x,
    "scaled": lambda x, random: x * random.uniform(1.1, 1.3),
    "noisy": lambda x, random: x * random.normal(1, 0.2, x.shape),
    "shifted": lambda x, random: x + 0.2 * np.abs(x).max(),
    "a row lost": lambda x, random: one_row(x, random, np.zeros_like),
    "a row doubled": lambda x, random: one_row(x, random, lambda row: 2 * row),
    "rows rotated": lambda x, random: np.roll(x, 1, 0) if x.ndim else x,
}


def planted(values, fault, random):
    changed = np.asarray(FAULTS[fault](values.astype(np.float64), random))
    if values.dtype.kind in "iu":
        changed = changed.round().clip(np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
    return np.asarray(changed, values.dtype)


def change_between(faulty, correct):
    """Relative to the largest value that is no mask."""
    counted = np.abs(correct) < 1e3
    return np.abs(faulty[counted] - correct[counted]).max() / np.abs(correct[counted]).max()


def network(kind, random, folder):
    shapes = {"w0": (8, 3, 3, 3), "w1": (8, 8, 2, 2), "w2": (CLASSES, 128), "b0": (8,), "b2": (CLASSES,)}
    weights = {n: np.float32(random.normal(0, np.prod(s[1:] or 9) ** -0.5, s)) for n, s in shapes.items()}
    if kind.startswith("masked"):
        masked = random.permutation(CLASSES) < random.choice([1, 4, 9])
        mask = random.choice([-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
        weights |= {"masked": masked, "mask": np.array(mask, np.float32), "zero": 0.0}
    body = NETWORK + ENDS.get(kind, ENDS["float"])
    onnx.save(make_model("(float[n,3,8,8] x) => (float[n,12] y)", body, 21, **weights), path := folder / "m.onnx")
    if kind in ENDS:
        return path
    form, *width = kind.split()
    feeds = [{"x": random.standard_normal((16, 3, 8, 8), np.float32)}]
    return quantize_static(path, folder / "q.onnx", feeds, form, form == "QDQ", bits=16 if width else 8)


def faulty_files(source, inputs, random):
    """For each kind of fault, a copy of the file in which it moves the output of some input far enough."""
    correct = onnx.load(source)
    expected = [run_onnxruntime(correct, {"x": x})["y"] for x in inputs]
    places = [n for n, tensor in enumerate(correct.graph.initializer) if tensor.name not in ("masked", "mask", "zero")]
    for fault in FAULTS:
        for place in random.permutation(places):
            tensor = (model := copy.deepcopy(correct)).graph.initializer[place]
            if tensor.data_type == onnx.TensorProto.INT32 and not onnx.numpy_helper.to_array(tensor).any():
                continue  # the zero point of a bias must be zero
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(planted(onnx.numpy_helper.to_array(tensor), fault, random), tensor.name)
            )
            changes = [
                change_between(run_onnxruntime(model, {"x": x})["y"], y) for x, y in zip(inputs, expected, strict=True)
            ]
            if max(changes) >= LEAST_CHANGE:
                onnx.save(model, path := source.with_name("faulty.onnx"))
                yield f"{tensor.name} {fault}", path, sum(change >= LEAST_CHANGE for change in changes)
                break


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [*ENDS, "QDQ", "QOperator", pytest.param("QDQ int16", marks=pytest.mark.slow)])
def test_one_input(kind, seed, tmp_path):
    random = np.random.default_rng(seed)
    source, x = network(kind, random, tmp_path), random.standard_normal((4, 3, 8, 8), np.float32)
    assert netconv.validate(source, inputs=x).passed
    assert netconv.validate(source, batch=4, seed=seed).passed
    verdicts = {
        name: netconv.validate(faulty, onnx=source, inputs=x).passed
        for name, faulty, _ in faulty_files(source, [x], random)
    }
    assert len(verdicts) >= 5
    assert [name for name, passed in verdicts.items() if passed] == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["float", "masked", pytest.param("QDQ", marks=pytest.mark.slow)])
def test_a_folder(kind, seed, tmp_path):
    """Its files differ in scale, so a fault shows more in some than in others."""
    random = np.random.default_rng(seed)
    source, files = network(kind, random, tmp_path), tmp_path / "files"
    inputs = [scale * random.standard_normal((1, 3, 8, 8), np.float32) for scale in (1, 0.01, 3)]
    files.mkdir()
    for number, x in enumerate(inputs):
        np.save(files / f"{number}.npy", x)
    options = {"onnx": source, "inputs": files, "batch": 1 + seed % 3}
    assert netconv.validate(source, **options).passed
    found = {}
    for name, faulty, moved in faulty_files(source, inputs, random):
        result = netconv.validate(faulty, **options)
        found[name] = not result.passed and result.folder.failed >= moved
    assert len(found) >= 5
    assert [name for name, is_found in found.items() if not is_found] == []


def trainable(seed, folder):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8), nn.Tanh()
    module = nn.Sequential(*layers, nn.Linear(8, 5)).eval()
    for weight in module[1].parameters():
        weight.data += 0.3 * torch.rand(4)
    return module, export(module, torch.randn(4, 3, 6, 6), folder / "m.onnx")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gradient(seed, tmp_path, monkeypatch):
    (module, source), random = trainable(seed, tmp_path), np.random.default_rng(seed)
    options = {"train": True, "torch": module, "batch": 4, "seed": seed}
    assert netconv.validate(source, **options).passed
    for op, position in [("Conv", 1), ("Tanh", 0), ("Relu", 0), ("Gemm", (seed + 1) % 3)]:
        factor = 1 + random.choice([-1, 1]) * LEAST_CHANGE

        def faulty(layer, correct=backward.RULES[op], position=position, factor=float(factor)):
            return [g * factor if p == position and g is not None else g for p, g in enumerate(correct(layer))]

        with monkeypatch.context() as patch:
            patch.setitem(backward.RULES, op, faulty)
            assert not netconv.validate(source, **options).passed, op


@pytest.mark.parametrize("seed", SEEDS)
def test_a_saved_step(seed, tmp_path, cli):
    (module, source), random = trainable(seed, tmp_path), np.random.default_rng(seed)
    flags, step = [["--optimizer", "adam"], ["--momentum", 0.9], []][seed % 3], tmp_path / "m.train.json"
    cli("convert", source, "--train", "--lr", 0.1, *flags)
    assert netconv.validate(step, torch=module, batch=4).passed
    correct = {path: path.read_bytes() for path in tmp_path.glob("m.train.*")}
    weights = random.permutation([name for name, _ in module.named_parameters()]).tolist()
    for name, fault in [*zip(weights[:3], itertools.cycle(["negated", "scaled"])), (RATE, "scaled")]:
        edit_weights(step, name, lambda values, fault=fault: planted(values, fault, random))
        assert not netconv.validate(step, torch=module, batch=4).passed, name
        for path, content in correct.items():
            path.write_bytes(content)
    step.write_text(re.sub(r'(weight \(update\)/Sub", "type": )"Sub"', r'\1"Add"', step.read_text(), count=1))
    assert not netconv.validate(step, torch=module, batch=4).passed
