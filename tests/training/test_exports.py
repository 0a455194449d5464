"""Training what PyTorch's two exporters write: only what the module trains, and back to a model for inference."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import netconv
from tests.support import trained_models
from tests.support.graphs import assert_close, run_onnxruntime
from tests.support.torch_models import export

EXPORTERS = ["torchscript", "dynamo"]


def exported(module, example, exporter, folder):
    """As the manual recommends."""
    path = folder / "m.onnx"
    if exporter == "torchscript":
        mode = torch.onnx.TrainingMode.PRESERVE
        return export(module, example, path, training=mode)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (example,), path, input_names=["x"], optimize=False, verbose=False)
    return path


def assert_same_gradients(trainer, module, x):
    labels = torch.arange(len(x)) % 3
    functional.cross_entropy(module(x), labels).backward()
    expected = {name: weight.grad.numpy() for name, weight in module.named_parameters() if weight.grad is not None}
    gradients = trainer.gradients({"x": x.numpy()}, labels.numpy())
    assert gradients.keys() == expected.keys()
    for name, values in expected.items():
        assert_close(gradients[name], values, 1e-4)


def assert_trains_like_pytorch(module, x, exporter, folder, tolerance):
    trainer, labels = netconv.Trainer(exported(module, x, exporter, folder), lr=1e-3), torch.arange(len(x))
    before = copy.deepcopy(module).eval()(x).detach().numpy()
    optimizer = torch.optim.SGD(module.train().double().parameters(), 1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := functional.cross_entropy(module(x.double()), labels)).backward()
        optimizer.step()
        assert trainer.step({"x": x.numpy()}, labels.numpy()) == pytest.approx(loss.item(), tolerance)
    expected, feeds = module.eval()(x.double()).detach().float().numpy(), {"x": x.numpy()}
    assert np.abs(expected - before).max() > 20 * tolerance * np.abs(expected).max()
    for name in ("trained.json", "trained.onnx"):
        netconv.save(trainer.model(), folder / name)
        assert_close(*netconv.Session(folder / name).run(feeds).values(), expected, tolerance)
    assert_close(*run_onnxruntime(onnx.load(folder / "trained.onnx"), feeds).values(), expected, tolerance)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_trained_network_gives_pytorch_s_eval_results(exporter, tmp_path):
    """With `optimize=False`, the zero bias of a convolution comes from a CastLike of its input."""
    assert_trains_like_pytorch(trained_models.network(), torch.randn(4, 3, 10, 10), exporter, tmp_path, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_trained_resnet18_gives_pytorch_s_eval_results(exporter, is_training, tmp_path):
    module = trained_models.resnet18().train(is_training)
    assert_trains_like_pytorch(module, torch.randn(4, 3, 224, 224), exporter, tmp_path, 1e-3)


class Dropping(nn.Module):
    def __init__(self, drop):
        super().__init__()
        self.conv, self.drop, self.head = nn.Conv2d(3, 3, 1), drop, nn.Linear(48, 3)

    def forward(self, x):
        return self.head((x + self.drop(self.conv(x))).flatten(1))


@pytest.mark.parametrize(
    ("drop", "exporter"),
    [
        *((torchvision.ops.StochasticDepth(0.4, mode), e) for mode in ("row", "batch") for e in EXPORTERS),
        (nn.Dropout2d(0.3), "dynamo"),  # TorchScript's exporter refuses it in training mode
    ],
    ids=str,
)
def test_random_drops_end_with_the_training(drop, exporter, tmp_path):
    torch.manual_seed(0)
    module, x, labels = Dropping(drop), torch.randn(8, 3, 4, 4), np.arange(8) % 3
    trainer = netconv.Trainer(exported(module, x, exporter, tmp_path), lr=0.0)
    assert len({trainer.step({"x": x.numpy()}, labels) for _ in range(12)}) > 1
    (y,) = netconv.Session(trainer.model()).run({"x": x.numpy()}).values()
    assert_close(y, module.eval()(x).detach().numpy())


class Mixed(nn.Module):
    """It has each kind of tensor that PyTorch does not train."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.2, 0.3, 0.25]).view(3, 1, 1))
        self.register_buffer("places", torch.randn(4, 4, 4))
        self.conv, self.head = nn.Conv2d(3, 4, 1, bias=False), nn.Linear(64, 3)
        self.live, self.kept = nn.BatchNorm2d(4, affine=False), nn.BatchNorm2d(4)
        self.plain = nn.Sequential(nn.GroupNorm(2, 4, affine=False), nn.LayerNorm(4, elementwise_affine=False))
        for values in (self.kept.running_mean, self.kept.running_var, self.kept.weight.data, self.kept.bias.data):
            values += torch.rand(4)
        self.kept.eval()

    def forward(self, x):
        x = self.live(self.conv((x - self.mean) / self.std)) + self.places
        return self.head(self.plain(self.kept(x).tanh()).flatten(1))


def test_the_dynamo_exporter_records_what_is_not_trained(tmp_path):
    torch.manual_seed(0)
    module, x = Mixed(), torch.randn(4, 3, 4, 4)
    assert_same_gradients(netconv.Trainer(exported(module, x, "dynamo", tmp_path)), module, x)


def test_a_buffer_that_the_file_does_not_mark_is_named_with_its_flag(tmp_path, caplog):
    torch.manual_seed(0)
    module, x = Mixed(), torch.randn(4, 3, 4, 4)
    netconv.Trainer(source := exported(module, x, "torchscript", tmp_path))
    (doubt,) = [message for message in caplog.messages if "buffers" in message]
    assert "all of 'places' are trained. --freeze" in doubt
    assert_same_gradients(netconv.Trainer(source, freeze=["places"]), module, x)
    trainer = netconv.Trainer(source, unfreeze=["mean"])
    assert {"mean", "std"} & trainer.gradients({"x": x.numpy()}, [0, 1, 2, 0]).keys() == {"mean"}


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_padding_row_of_an_embedding_stays(exporter, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(6, 4, padding_idx=2), nn.Flatten(), nn.Linear(12, 3))
    x = torch.tensor([[2, 1, 0], [5, 2, 2]])
    assert_same_gradients(netconv.Trainer(exported(module, x, exporter, tmp_path)), module, x)


class Detaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        x = self.first(x)
        return x * self.second(x.detach())


def test_a_recorded_detach_stops_the_gradient(tmp_path):
    torch.manual_seed(0)
    module, x = Detaching(), torch.randn(4, 3)
    assert_same_gradients(netconv.Trainer(exported(module, x, "dynamo", tmp_path)), module, x)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_tied_weights_stay_one(exporter, tmp_path):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(4, 3)
    module[2].weight = module[0].weight
    trainer, labels = netconv.Trainer(exported(module, x, exporter, tmp_path), lr=0.5), torch.tensor([0, 1, 2, 0])
    functional.cross_entropy(module(x), labels).backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    trainer.step({"x": x.numpy()}, labels.numpy())
    assert_close(*netconv.Session(trainer.model()).run({"x": x.numpy()}).values(), module(x).detach().numpy(), 1e-4)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_validate_names_a_parameter_that_needs_no_gradient(exporter, tmp_path):
    """Neither exporter records `requires_grad`."""
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(4, 3)
    module[0].requires_grad_(False)
    source = exported(module, x, exporter, tmp_path)
    with pytest.raises(netconv.NetconvError, match=r"does not train.*'0.weight'.*--freeze"):
        netconv.validate(source, train=True, torch=module)
    assert netconv.validate(source, train=True, torch=module, freeze=["0.weight", "0.bias"]).passed
