"""The losses and their labels, against `torch.nn.functional`."""

from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import netconv
from tests.support.graphs import assert_close, make_model
from tests.support.torch_models import export

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((2, 3, 4), np.float32), RANDOM.standard_normal((4, 5), np.float32)
SHARES = RANDOM.random((2, 3, 5), np.float32)
LAST, FIRST = np.array([[4, 0, 1], [2, 1, 3]]), RANDOM.integers(0, 3, (2, 5))
PADDED = np.where(LAST == 1, -100, LAST)


def trainer_of(folder, body="y = MatMul(x, w)", w=W, **options):
    onnx.save(make_model("(float[n,t,4] x) => (y)", body, w=w), folder / "m.onnx")
    return netconv.Trainer(folder / "m.onnx", **options)


def classes_last(scores, labels, **options):
    return functional.cross_entropy(scores.flatten(0, 1), labels.flatten(0, 1), **options)


def assert_follows(trainer, loss_of, labels, x=X):
    w = torch.tensor(trainer.weights()["w"], requires_grad=True)
    (loss := loss_of(torch.tensor(x) @ w, torch.tensor(labels))).backward()
    assert_close(trainer.gradients(x, labels)["w"], w.grad.numpy(), 1e-4)
    assert trainer.step(x, labels) == pytest.approx(loss.item(), 1e-4, nan_ok=True)


def test_adamw_takes_padded_and_soft_labels_with_the_classes_last(tmp_path):
    trainer = trainer_of(tmp_path, optimizer="adamw", lr=0.1, betas=(0.8, 0.8), eps=0.01, label_smoothing=0.2)
    w = torch.tensor(W, requires_grad=True)
    optimizer = torch.optim.AdamW([w], 0.1, (0.8, 0.8), 0.01)
    loss_of = partial(classes_last, label_smoothing=0.2)
    for labels in (PADDED, SHARES, LAST, np.full_like(LAST, -100), LAST):
        assert_follows(trainer, loss_of, labels)
        optimizer.zero_grad()
        loss_of(torch.tensor(X) @ w, torch.tensor(labels)).backward()
        optimizer.step()
    assert_close(trainer.weights()["w"], w.detach().numpy(), 1e-4)
    assert trainer.steps == 5


@pytest.mark.parametrize(
    ("options", "loss_of", "labels"),
    [
        ({"ignore_index": 1}, lambda *pair: classes_last(*pair, ignore_index=1), LAST),
        ({}, functional.cross_entropy, FIRST),
        pytest.param({"class_axis": 1}, functional.cross_entropy, SHARES, marks=pytest.mark.slow),
        ({"loss": "binary-cross-entropy-with-logits"}, functional.binary_cross_entropy_with_logits, SHARES),
    ],
)
def test_a_loss_on_logits(options, loss_of, labels, tmp_path):
    trainer = trainer_of(tmp_path, **options)
    for scale in (1, 100):
        assert_follows(trainer, loss_of, labels, X * scale)


def test_binary_cross_entropy_takes_probabilities_alone(tmp_path):
    trainer = trainer_of(tmp_path, "m = MatMul(x, w) y = Sigmoid(m)", loss="binary-cross-entropy")
    saturating = np.concatenate([X[:1], X[1:] * 1e4])
    for x in (X, saturating):
        assert_follows(trainer, lambda m, y: functional.binary_cross_entropy(m.sigmoid(), y.float()), SHARES > 0.5, x)
    trainer = trainer_of(tmp_path, loss="binary-cross-entropy")
    with pytest.raises(netconv.NetconvError, match="For logits, use binary-cross-entropy-with-logits"):
        trainer.step(X, SHARES)
    assert np.array_equal(trainer.weights()["w"], W)


def test_an_axis_in_doubt_is_not_guessed_in_silence(tmp_path, caplog):
    square, labels = W[:, :3], LAST % 3
    trainer = trainer_of(tmp_path, w=square)
    for doubtful in (labels, SHARES[..., :3]):
        with pytest.raises(netconv.NetconvError, match=r"does not tell which axis.*class_axis=-1"):
            trainer.step(X, doubtful)
    trainer.step(X[:, :2], labels[:, :2])  # which settles it, for a checkpoint too
    trainer.save(tmp_path / "run.json")
    assert_follows(netconv.Trainer(tmp_path / "run.json"), classes_last, labels)
    moved = trainer_of(tmp_path, "m = MatMul(x, w) y = Transpose<perm=[0,2,1]>(m)", square)
    assert_follows(moved, classes_last, labels)
    assert not caplog.text
    trainer_of(tmp_path, "m = MatMul(x, w) y = Concat<axis=0>(m, m)", square).step(X, np.tile(labels, (2, 1)))
    assert "axis 1 is taken" in caplog.text


def test_a_length_that_the_model_computes_tells_the_axis_too(tmp_path):
    trainer = trainer_of(tmp_path, "c = Concat<axis=1>(x, x) y = MatMul(c, w)")
    assert_follows(trainer, lambda y, labels: functional.cross_entropy(y.repeat(1, 2, 1), labels), FIRST)


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, np.where(LAST == 3, 5, LAST), r"label 5 at \[1, 2\] is out of range. The classes go from 0 to 4"),
        ({"ignore_index": 0}, PADDED, r"label -100 at \[0, 2\] .* and 0 is ignored"),
        ({}, LAST.astype(np.uint64) - 1, r"label 18446744073709551615 at \[0, 1\]"),
        ({"class_axis": 1}, FIRST + 3, r"label \d at \[0, 0\] is out of range. The classes go from 0 to 2"),
        ({"class_axis": 1, "ignore_index": 255}, np.where(FIRST == 0, 255, 3), "label 3 at"),
        (
            {"ignore_index": 255},
            np.tile(np.where(LAST == 0, 255, LAST), (2, 1)),
            r"labels are int64\[4, 3\].*\[2, 3, 5\]",
        ),
        ({}, LAST.astype(np.float32), r"labels are float32\[2, 3\].*takes integers"),
        ({}, LAST[:1], r"labels are int64\[1, 3\]"),
        ({}, LAST[:, :2], r"labels are int64\[2, 2\]"),
        ({}, np.tile(LAST, 2), r"labels are int64\[2, 6\]"),
        ({}, LAST.astype(str), "labels must be numbers"),
        ({"class_axis": -1}, SHARES - 1, "Each must be a probability"),
        ({"class_axis": -1}, SHARES[:1], r"labels are float32\[1, 3, 5\]"),
        ({"class_axis": -1, "ignore_index": 0}, SHARES, "does not go with soft labels"),
        ({"loss": "binary-cross-entropy-with-logits"}, np.full((2, 3, 5), -1), r"label -1 at \[0, 0, 0\]"),
        ({"loss": "mse"}, SHARES * np.nan, "label nan at"),
    ],
)
def test_a_bad_label_is_reported_as_one_and_changes_nothing(options, labels, message, tmp_path):
    trainer = trainer_of(tmp_path, **options)
    with pytest.raises(netconv.NetconvError, match=message):
        trainer.step(X, labels)
    assert trainer.steps == 0
    assert np.array_equal(trainer.weights()["w"], W)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"betas": (0.9, 0.95)}, "--betas goes with adam or adamw, not sgd"),
        ({"eps": 1e-3}, "--eps goes with"),
        ({"optimizer": "adam", "betas": (0.9,)}, "betas: List should have at least 2"),
        ({"optimizer": "adam", "betas": (0.9, 1)}, "betas: Input should be less than 1"),
        ({"loss": "mse", "label_smoothing": 0.1}, "--label-smoothing goes with --loss cross-entropy"),
        ({"lr": 1e39}, "lr: Input should be less"),
    ],
)
def test_an_option_that_cannot_act_is_refused(options, message, tmp_path):
    with pytest.raises(netconv.NetconvError, match=message):
        trainer_of(tmp_path, **options)


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 5)


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer adamw --lr 0.1 --weight-decay 5 --class-axis -1 --ignore-index 1",
        pytest.param("--class-axis -1 --soft-labels --label-smoothing 0.3", marks=pytest.mark.slow),
        pytest.param("--class-axis -1 --optimizer adam --betas 0.5,0.6 --eps 0.1", marks=pytest.mark.slow),
        pytest.param("--loss binary-cross-entropy-with-logits --optimizer adamw", marks=pytest.mark.slow),
    ],
)
def test_the_flags_make_a_step_that_validates(flags, tmp_path, cli):
    source = export(linear(), torch.tensor(X), tmp_path / "m.onnx")
    cli("convert", source, "--train", *flags.split())
    cli("validate", source.with_suffix(".train.json"), "--torch", f"{__file__}:linear", "--batch", 2)


def test_the_commands_name_a_bad_label_and_a_doubtful_axis(tmp_path, cli):
    source = export(linear(), torch.tensor(X), tmp_path / "m.onnx")
    np.savez(data := tmp_path / "data.npz", x=X, labels=LAST + 1)
    assert "label 5 at [0, 0]" in cli("bench", source, "--train", "--class-axis", -1, "--input", data, status=2).err
    assert "--class-axis 2" in cli("convert", source, "--train").err
    assert "first axis is the batch" in cli("convert", source, "--train", "--class-axis", 0, status=2).err
    assert "goes with --loss" in cli("convert", source, "--train", "--loss", "mse", "--soft-labels", status=2).err
