"""Training a PyTorch module in one call follows PyTorch, in all that an export would lose."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import netconv
from tests.support.graphs import assert_close
from tests.support.torch_models import notices


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(6, 4, padding_idx=2), nn.Linear(4, 6, bias=False)
        self.head.weight = self.words.weight
        self.words.weight.data[2] = 1  # so that its values do not give the padding away
        self.register_buffer("offset", torch.randn(4))
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.frozen, self.teacher = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.twice, self.kept = nn.BatchNorm1d(4, momentum=0.3), nn.BatchNorm1d(4).eval()
        self.twice.weight.requires_grad_(False)
        self.untracked, self.idle = nn.BatchNorm1d(4, track_running_stats=False), nn.Dropout().eval()

    def forward(self, ids):
        first, second = (self.twice(part) for part in self.words(ids).unbind(1))
        with torch.no_grad():
            target = self.teacher(first)
        x = self.kept(self.frozen(first) * second + self.offset) + self.untracked(second.tanh()) * target
        return {"logits": self.head(self.idle(x)) * self.temperature}


def assert_follows_pytorch(module, trainer, batches, optimizer, tolerance=1e-4, **loss_options):
    for inputs, labels in batches:
        optimizer.zero_grad()
        output = module(**inputs) if isinstance(inputs, dict) else module(inputs)
        logits = output if torch.is_tensor(output) else output["logits"]
        (loss := functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **loss_options)).backward()
        optimizer.step()
        assert trainer.step(inputs, labels) == pytest.approx(loss.item(), tolerance)


def test_what_the_module_trains_is_trained_and_nothing_else(caplog):
    module, batches = Mixed(), [(torch.randint(6, (size, 2)), torch.randint(6, (size,))) for size in (8, 8, 8)]
    before = copy.deepcopy(module.state_dict())
    with torch.no_grad():
        trainer = netconv.Trainer(module, example_inputs=batches[0][0][:1], lr=0.1, weight_decay=0.1)
    assert not notices(caplog)
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())
    assert all(weight.grad is None for weight in module.parameters())
    assert_follows_pytorch(module, trainer, batches, torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1))
    weights = trainer.weights()
    assert "head.weight" not in weights
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and name != "head.weight":
            assert_close(weights.get(name, before[name].numpy()), tensor.numpy(), 1e-4)
    ids = torch.randint(6, (5, 2))
    assert_close(
        netconv.Session(trainer.model()).run(ids)["logits"], module.eval()(ids)["logits"].detach().numpy(), 1e-4
    )


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Wrapping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.second = nn.Linear(4, 4), function, nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.function(self.first(x)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Wrapping(Reversing.apply), "other gradients for 'first.weight', 'first.bias'"),
        (lambda: nn.Sequential(Wrapping(Reversing.apply), nn.BatchNorm1d(4), nn.Dropout()), "other gradients"),
        (lambda: Wrapping(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))), "Each call changes the buffer"),
        (lambda: Wrapping(nn.BatchNorm1d(4, momentum=None)), "PyTorch cannot export"),
        (lambda: nn.InstanceNorm1d(3, track_running_stats=True), "statistics of an InstanceNorm"),
        (lambda: nn.Embedding(4, 4, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: nn.Embedding(4, 4, max_norm=1.0), "max_norm|cannot export"),
        (lambda: nn.Embedding(4, 4).half(), r"Call float\(\)"),
    ],
)
def test_what_cannot_be_followed_is_refused(make, message):
    example = torch.arange(3) if isinstance(module := make(), nn.Embedding) else torch.randn(3, 4)
    with pytest.raises(netconv.NetconvError, match=message):
        netconv.Trainer(module, example_inputs=example)


@pytest.mark.slow
def test_attention_drops_while_training_and_not_afterwards():
    module = Wrapping(lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * module.training))
    x = torch.randn(2, 2, 6, 4)
    trainer = netconv.Trainer(module, example_inputs=x, loss="mse", lr=0.0)
    assert trainer.step(x, x) != trainer.step(x, x)
    assert_close(netconv.Session(trainer.model()).run(x)["output"], module.eval()(x).detach().numpy())


@pytest.mark.slow
@pytest.mark.parametrize("change", [lambda x: x * 2, lambda x: x + torch.randn_like(x)], ids=["fixed", "random"])
def test_code_that_runs_only_in_training_gives_no_wrong_model(change, tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return change(x) if self.training else x

    trainer = netconv.Trainer(Wrapping(Branching()), example_inputs=torch.randn(3, 4))
    trainer.step(torch.randn(3, 4), torch.arange(3))
    trainer.save(tmp_path / "run.json")
    for each in (trainer, netconv.Trainer(tmp_path / "run.json")):
        with pytest.raises(netconv.NetconvError, match=r"Wrapping computes something else in eval\(\) mode"):
            each.model()


class TwoOutputs(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.layer, self.second = nn.Linear(4, 4), second

    def forward(self, x):
        return (y := self.layer(x.float())), self.second(y, self.training)


def only_in_training(y, training):
    assert training, "no mode for inference"
    return y.relu()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "refused by ONNX Runtime"])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda y, training: y.relu(), None),
        (lambda y, training: y.relu() if training else None, None),
        (lambda y, training: y.relu() if training else y.tanh(), "TwoOutputs computes something else"),
        (only_in_training, "TwoOutputs cannot be compared .* no mode for inference"),
    ],
    ids=["the same", "an auxiliary head", "a later output differs", "fails in eval mode"],
)
def test_the_trained_model_is_given_only_if_it_was_checked(second, message, dtype):
    module, x = TwoOutputs(second), torch.randn(3, 4, dtype=dtype)
    trainer = netconv.Trainer(module, example_inputs=x, lr=0.0)
    trainer.step(x, torch.arange(3))
    if message:
        with pytest.raises(netconv.NetconvError, match=message):
            trainer.model()
    else:
        first, *_ = netconv.Session(trainer.model()).run(x).values()
        assert_close(first, module.eval()(x)[0].detach().numpy())


@pytest.mark.slow
def test_a_module_in_eval_mode_is_trained_so_with_a_notice(caplog):
    module, x = Wrapping(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())).eval(), torch.randn(4, 4)
    trainer = netconv.Trainer(module, example_inputs=x, lr=0.1)
    (notice,) = notices(caplog)
    assert "Call train()" in notice
    assert_follows_pytorch(module, trainer, [(x, torch.arange(4))] * 3, torch.optim.SGD(module.parameters(), 0.1))


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(12,), (12, 7, 50, 9)], ids=["one length", "changing lengths"])
def test_a_small_gpt_with_padding_follows_adamw(lengths, tmp_path):
    import transformers

    torch.manual_seed(0)
    without_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=64, n_embd=32, n_layer=2, n_head=4, **without_dropout)
    module, batches = transformers.GPT2LMHeadModel(config), []
    for number in range(20):
        length = lengths[number % len(lengths)]
        ids = (torch.randint(50, (4, 1)) + torch.arange(length + 1)) % 50
        mask = torch.arange(length) < torch.randint(2, length + 1, (4, 1))
        batches.append(({"input_ids": ids[:, :-1], "attention_mask": mask.long()}, ids[:, 1:].where(mask, -100)))
    axes = {name: {1: "length"} for name in batches[0][0] if lengths[1:]}
    trainer = netconv.Trainer(module, example_inputs=batches[0][0], dynamic_axes=axes, optimizer="adamw", lr=3e-3)
    optimizer = torch.optim.AdamW(module.parameters(), 3e-3)
    assert_follows_pytorch(module, trainer, batches[:10], optimizer)
    trainer.save(tmp_path / "run.json")
    resumed = netconv.Trainer(tmp_path / "run.json")
    assert_follows_pytorch(module, resumed, batches[10:], optimizer)
    assert max(trainer.step(*batch) for batch in batches[10:]) < 0.95 * np.log(50)
    assert all(np.array_equal(values, resumed.weights()[name]) for name, values in trainer.weights().items())


@pytest.mark.slow
def test_a_pt2_file_and_a_converted_module_train(tmp_path):
    torch.manual_seed(0)
    module, x = Wrapping(nn.BatchNorm1d(4)), torch.randn(4, 4)
    module.first.requires_grad_(False)
    assert netconv.validate(netconv.convert(module, example_inputs={"x": x}), train=True, torch=module, batch=3).passed
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    trainer = netconv.Trainer(tmp_path / "m.pt2", lr=0.1)
    assert_follows_pytorch(module, trainer, [(x, torch.arange(4))] * 3, torch.optim.SGD(module.parameters(), 0.1))
