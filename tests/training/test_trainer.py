"""`netconv.Trainer` against `torch.optim`."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch

import netconv
from tests.support import trained_models
from tests.support.graphs import assert_close, make_model, norm_weights, run_onnxruntime
from tests.support.torch_models import export

OPTIMIZERS = [
    ("sgd", torch.optim.SGD, {"lr": 0.1}),
    ("sgd", torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("adam", torch.optim.Adam, {"weight_decay": 0.1}),
    ("rmsprop", torch.optim.RMSprop, {"lr": 0.003, "momentum": 0.5, "weight_decay": 0.1}),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return trained_models.exported(trained_models.network, tmp_path_factory.mktemp("training") / "m.onnx")


def batch(size, seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((size, 3, 10, 10), np.float32), random.integers(0, 5, size)


def saved_weights(trainer, path):
    netconv.save(trainer.model(), path)
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(("name", "kind", "settings"), OPTIMIZERS)
def test_five_steps_follow_pytorch(name, kind, settings, source, tmp_path):
    module, trainer = trained_models.network().train().double(), netconv.Trainer(source, optimizer=name, **settings)
    optimizer = kind(module.parameters(), **settings)
    for seed, size in enumerate((6, 6, 6, 3, 6)):
        x, labels = batch(size, seed)
        if seed == 4:
            trainer.lr = optimizer.param_groups[0]["lr"] = trainer.lr / 2
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(module(torch.tensor(x).double()), torch.tensor(labels))).backward()
        optimizer.step()
        assert trainer.step({"x": x}, labels) == pytest.approx(loss.item(), 1e-4)
    weights = saved_weights(trainer, tmp_path / "trained.onnx")
    for key, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            assert_close(weights[key], tensor.float().numpy(), 1e-3)
    (y,) = run_onnxruntime(onnx.load(tmp_path / "trained.onnx"), {"x": x}).values()
    assert_close(y, module.eval()(torch.tensor(x).double()).detach().float().numpy(), 1e-3)


def test_gradients_change_nothing_and_steps_repeat_exactly(source):
    (x, labels), first, second = batch(6), *(netconv.Trainer(source, lr=0.1) for _ in "ab")
    before = first.gradients({"x": x}, labels)
    assert before.keys() == dict(trained_models.network().named_parameters()).keys()
    assert [first.step({"x": x}, labels) for _ in range(3)] == [second.step({"x": x}, labels) for _ in range(3)]
    assert not np.array_equal(first.gradients({"x": x}, labels)["stem.0.weight"], before["stem.0.weight"])


def test_frozen_layers_keep_their_weights_and_statistics(source, tmp_path):
    trainer, module = netconv.Trainer(source, lr=0.1, freeze=["stem"]), trained_models.network().train()
    x, labels = batch(6)
    module.stem.eval()
    torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(labels)).backward()
    gradients = trainer.gradients({"x": x}, labels)
    assert not any(name.startswith("stem") for name in gradients)
    assert_close(gradients["branch.0.weight"], module.branch[0].weight.grad.numpy(), 1e-4)
    trainer.step({"x": x}, labels)
    weights = saved_weights(trainer, tmp_path / "trained.onnx")
    assert all(np.array_equal(weights[f"stem.{n}"], t) for n, t in module.stem.state_dict().items() if t.ndim)


@pytest.mark.parametrize("wrong", [5, -1])
def test_a_label_out_of_range_fails_the_step_and_leaves_the_weights(wrong, source):
    (x, labels), trainer, other = batch(2), *(netconv.Trainer(source, lr=0.1) for _ in "ab")
    with pytest.raises(netconv.NetconvError, match="out of range"):
        trainer.step({"x": x}, [0, wrong])
    with pytest.raises(netconv.NetconvError):
        trainer.step({"x": x}, labels[:1])
    assert [trainer.step({"x": x}, labels) for _ in "ab"] == [other.step({"x": x}, labels) for _ in "ab"]


def test_dropout_drops_while_training_and_not_afterwards(tmp_path):
    weights = {"w": np.ones(4000, np.float32), "ratio": 0.25, "on": True}
    model = make_model("(float[1,4000] x) => (float[1,4000] y)", "m = Mul(x, w)  y = Dropout(m, ratio, on)", **weights)
    onnx.save(model, tmp_path / "m.onnx")
    trainer, x = netconv.Trainer(tmp_path / "m.onnx", loss="mse", lr=0.0), np.ones((1, 4000), np.float32)
    gradient = trainer.gradients({"x": x}, 0 * x)["w"]
    assert np.mean(gradient == 0) == pytest.approx(0.25, abs=0.03)
    assert gradient[gradient != 0] == pytest.approx(2 / 0.75**2 / 4000)
    assert trainer.step({"x": x}, 0 * x) != trainer.step({"x": x}, 0 * x)
    assert np.array_equal(netconv.Session(trainer.model()).run({"x": x})["y"], x)


@pytest.mark.parametrize(
    ("options", "notice"),
    [({"do_constant_folding": True}, "folded BatchNorm"), ({"training": torch.onnx.TrainingMode.TRAINING}, "")],
)
def test_what_the_exporter_did_to_batch_norm(options, notice, tmp_path, caplog):
    source = export(trained_models.network(), torch.randn(4, 3, 10, 10), tmp_path / "m.onnx", **options)
    x, labels = batch(6)
    assert ("stem.1.weight" in netconv.Trainer(source).gradients({"x": x}, labels)) == (not notice)
    assert notice in caplog.text if notice else not caplog.text


def test_a_layer_without_a_rule_is_named_and_freezing_passes_it(tmp_path):
    model = make_model("(float[2,3] x) => (y)", "a = MatMul(x, v)  b = Atan(a)  y = MatMul(b, w)", v=(3, 3), w=(3, 3))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(netconv.NetconvError, match=r"Layer 'b' \(Atan\).*no rule.*--freeze"):
        netconv.Trainer(tmp_path / "m.onnx")
    trainer = netconv.Trainer(tmp_path / "m.onnx", freeze=["a"])
    assert list(trainer.gradients({"x": np.ones((2, 3), np.float32)}, [0, 1])) == ["w"]
    with pytest.raises(netconv.NetconvError, match="nothing to train"):
        netconv.Trainer(tmp_path / "m.onnx", freeze=["a,y"])


def trainer_of(folder, signature, body, options=(), **weights):
    onnx.save(make_model(signature, body, **weights), folder / "m.onnx")
    return netconv.Trainer(folder / "m.onnx", **dict(options))


def test_copies_of_a_layer_learn_apart(tmp_path):
    first = torch.nn.Linear(3, 3)
    module = torch.nn.Sequential(first, torch.nn.Tanh(), copy.deepcopy(first)).eval()
    x, labels = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    gradients = netconv.Trainer(export(module, x, tmp_path / "m.onnx")).gradients({"x": x.numpy()}, labels.numpy())
    torch.nn.functional.cross_entropy(module(x), labels).backward()
    for name, parameter in module.named_parameters():
        assert_close(gradients[name], parameter.grad.numpy(), 1e-4)


def test_statistics_that_cannot_be_kept_are_refused(tmp_path):
    signature, weights = "(float[n,3] x) => (y)", norm_weights(3)
    with pytest.raises(netconv.NetconvError, match="shares its running statistics"):
        trainer_of(tmp_path, signature, "y = BatchNormalization(x, variance, mean, mean, variance)", **weights)
    trainer = trainer_of(tmp_path, signature, "y = BatchNormalization(x, gamma, beta, mean, variance)", **weights)
    with pytest.raises(netconv.NetconvError, match="at least 2 values"):
        trainer.step({"x": np.ones((1, 3), np.float32)}, [0])


@pytest.mark.parametrize(
    ("loss", "shape", "dtype"),
    [("cross-entropy", shape, int) for shape in ((2, 5, 4), (2, 4, 1))]
    + [("mse", shape, np.float32) for shape in ((2, 3, 5, 4), (2, 3, 1, 5))],
)
def test_labels_of_another_shape_are_refused(loss, shape, dtype, tmp_path):
    trainer = trainer_of(tmp_path, "(float[n,3,h,w] x) => (y)", "y = Mul(x, g)", {"loss": loss}, g=(3, 1, 1))
    with pytest.raises(netconv.NetconvError):
        trainer.step({"x": np.ones((2, 3, 4, 5), np.float32)}, np.zeros(shape, dtype))


def test_a_softmax_behind_a_view_and_a_size_from_data(tmp_path):
    body = """n = NonZero(k) rows = Squeeze(n, zero) g = Gather(x, rows) c = Conv(g, w) s = Softmax<axis=1>(c)
        y = Flatten(s)"""
    w, x = np.float32(np.random.default_rng(0).standard_normal((2, 4, 3, 1, 1)))
    trainer = trainer_of(tmp_path, "(float[4,3,1,1] x, bool[4] k) => (y)", body, {"lr": 0.5}, w=w, zero=[0])
    weights = torch.tensor(w, requires_grad=True)
    for _ in range(2):
        scores = torch.conv2d(torch.tensor(x[1:]), weights).flatten(1)
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor([0, 3, 1]))
        assert trainer.step({"x": x, "k": np.arange(4) > 0}, [0, 3, 1]) == pytest.approx(loss.item(), 1e-4)
        weights = weights - 0.5 * torch.autograd.grad(loss, weights)[0]


def test_a_description_s_own_options_hold(tmp_path):
    def described(loss):
        layers = [
            {"name": "fc", "type": "InnerProduct", "inputs": ["x"], "options": {"outputs": 3}, "frozen": True},
            {"name": "bn", "type": "BatchNorm", "inputs": ["fc"], "options": {"use_global_stats": True}},
            {"name": "loss", "type": "MSELoss", "inputs": ["target", "bn"], "options": loss},
        ]
        inputs = [{"name": name, "shape": [4, 3]} for name in ("x", "target")]
        operators = [layer | {"outputs": [layer["name"]]} for layer in layers]
        (tmp_path / "m.js").write_text(
            json.dumps({"inputs": inputs, "outputs": ["fc", "loss"], "operators": operators})
        )
        return netconv.Trainer(tmp_path / "m.js", lr=0.1)

    trainer, (x, target) = described({}), np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
    (y,) = netconv.Session(trainer.model()).run({"x": x}).values()
    gradients = trainer.gradients({"x": x}, target)
    assert gradients.keys() == {"bn.2", "bn.3"}
    assert_close(gradients["bn.3"], (y - target).sum(0) / 6)
    scale, bias = map(trainer.model().constants().get, ("bn.2", "bn.3"))
    assert_close(gradients["bn.2"], ((y - target) * (y - bias) / scale).sum(0) / 6, 1e-4)
    netconv.save(trainer.model(), tmp_path / "trained.json")
    assert netconv.Trainer(tmp_path / "trained.json", loss="mse").step({"x": x}, target) == pytest.approx(
        np.mean((y - target) ** 2), 1e-4
    )
    with pytest.raises(netconv.NetconvError, match="the reduce of 'loss'"):
        described({"reduce": "sum"})
