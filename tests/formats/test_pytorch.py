"""Converting PyTorch's modules and programs in one call. The reference is the module itself."""

import copy
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import netconv
from tests.support.graphs import assert_close
from tests.support.torch_models import notices

X = torch.randn(1, 4, generator=torch.Generator().manual_seed(0))
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 50}


@dataclasses.dataclass
class Result:
    relu: torch.Tensor  # the exporter has this name for a tensor of its own
    parts: tuple
    nothing: None = None


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout())
        self.stem(torch.randn(8, 4)).sum().backward()

    def forward(self, x, scale=1.0, shift=None):
        first, second = (self.stem(x) * scale).split(4, 1)
        return Result(first if shift is None else first + shift, (second, second))


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, *others):
        return self.function(x, *others)


class Flattening(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1) * len([1, 2])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1)


def shapes(ports):
    return {port.name: port.shape for port in ports}


def test_a_module_converts_quietly_and_stays_as_it_was(tmp_path, capfd, caplog, recwarn):
    module = Small()
    before, gradient, draws = (
        copy.deepcopy(module.state_dict()),
        module.stem[0].weight.grad.clone(),
        torch.get_rng_state(),
    )
    model = netconv.convert(module, example_inputs={"shift": X, "scale": 2.5, "x": X}, disable_fusing="stem.2")
    assert (capfd.readouterr(), notices(caplog), len(recwarn)) == (("", ""), [], 0)
    assert all(part.training for part in module.modules())
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())
    assert torch.equal(module.stem[0].weight.grad, gradient)
    assert torch.equal(torch.get_rng_state(), draws)
    assert model.layers_rewritten_by("fold-bn")
    session, (x, shift) = netconv.Session(model), torch.randn(2, 3, 4)
    assert shapes(session.inputs) == {"shift": ("batch", 4), "x": ("batch", 4)}
    assert list(shapes(session.outputs)) == ["relu", "parts_0", "parts_1"]
    assert_close(session.run({"x": x, "shift": shift})["relu"], module.eval()(x, 2.5, shift).relu.detach().numpy())
    netconv.save(model, tmp_path / "m.json")
    assert netconv.validate(tmp_path / "m.json", torch=module, batch=3).passed
    module.stem[1].running_mean += 1
    assert not netconv.validate(model, torch=module, batch=3).passed


def test_a_pt2_file_is_a_source_like_any_other(tmp_path, cli):
    module, path = Small().stem.eval(), tmp_path / "m.pt2"
    program = torch.export.export(module, (torch.randn(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, path)
    assert not cli("convert", path, "--validate").err
    cli("validate", tmp_path / "m.json", "--torch", path, "--batch", 5, "--per-layer")
    assert_close(*netconv.Session(netconv.convert(path)).run(X).values(), module(X).detach().numpy())
    assert "cannot be the output" in cli("convert", path, "-o", path, status=2).err
    torch.save(module.state_dict(), path)
    assert f"{path}: PyTorch cannot load it" in cli("convert", path, status=2).err


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x * 2 if x.shape[0] == 1 else x + 1, 3),
        pytest.param(lambda x: x * 2 if x.shape[0] == 1 else x + 1, 1, marks=pytest.mark.slow),
        pytest.param(lambda x: x * 2 if x.shape[0] > 4 else x + 1, 2, marks=pytest.mark.slow),
        pytest.param(lambda x: x * 2 if x.shape[0] % 2 else x + 1, 1, marks=pytest.mark.slow),
        pytest.param(lambda x: x.view(2, 2), 1, marks=pytest.mark.slow),
    ],
)
def test_a_batch_that_the_code_depends_on_stays_fixed(function, size, caplog):
    x = X.repeat(size, 1)
    session = netconv.Session(netconv.convert(Applying(function), example_inputs=x))
    assert shapes(session.inputs) == {"x": (size, 4)}
    assert f"fixed at {size}" in caplog.text
    assert_close(session.run(x)["output"], function(x).numpy())


@pytest.mark.slow
def test_len_does_not_fix_the_batch(caplog):
    session = netconv.Session(netconv.convert(Flattening(), example_inputs=torch.randn(1, 2, 3)))
    x = torch.randn(5, 2, 3)
    assert_close(session.run(x)["output"], Flattening()(x).numpy())
    assert not notices(caplog)
    assert "len" not in globals()


SIZES = {"example_inputs": torch.randn(2, 5, 7), "dynamic_axes": {"x": {1: "rows", 2: "columns"}}}


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (lambda rows, columns: rows > 100, "'rows': at a size of 101,"),
        pytest.param(lambda rows, columns: rows == 1, "'rows': at a size of 1,", marks=pytest.mark.slow),
        pytest.param(lambda rows, columns: columns == 37, "'columns': at a size of 37,", marks=pytest.mark.slow),
        pytest.param(lambda rows, columns: rows % 3 == 0, "'rows': at a size of 6,", marks=pytest.mark.slow),
        pytest.param(lambda rows, columns: rows == columns, "'rows': at a size of 7,", marks=pytest.mark.slow),
        pytest.param(lambda rows, columns: rows * columns > 1000, "branches on", marks=pytest.mark.slow),
    ],
)
def test_a_branch_on_a_size_that_varies_is_refused(condition, message):
    with pytest.raises(netconv.NetconvError, match=message):
        netconv.convert(Applying(lambda x: x * 2 if condition(*x.shape[1:]) else x + 1), **SIZES)


@pytest.mark.slow
def test_a_harmless_branch_passes_and_one_beyond_reach_gets_a_notice(caplog):
    module = Applying(lambda x: x * 2 if x.shape[1] > 8 else x + x if x.shape[2] < 50_000 else x)
    x = torch.randn(3, 20, 1)
    assert_close(netconv.Session(netconv.convert(module, **SIZES)).run(x)["output"], module(x).numpy())
    assert ["may branch where 'columns' is 50,000" in notice for notice in notices(caplog)] == [True]


@pytest.mark.slow
def test_a_program_s_ranges_are_named(caplog):
    sizes = ({0: torch.export.Dim("n"), 1: torch.export.Dim("m", min=3, max=8)},)
    netconv.convert(torch.export.export(nn.ReLU(), (torch.randn(2, 4),), dynamic_shapes=sizes))
    assert "exported for axis 1 from 3 to 8." in caplog.text


@pytest.mark.slow
def test_inputs_without_a_batch_and_nested_ones():
    module = Applying(lambda x, pair, table: (x * pair[0] - pair[1]) @ table)
    x = torch.randn(4, 4)
    model = netconv.convert(module, example_inputs=(x.numpy(), [x, x], torch.randn(4, 3)))
    assert [port.shape for port in netconv.Session(model).inputs] == [("batch", 4)] * 3 + [(4, 3)]
    assert netconv.validate(model, torch=module, batch=7).passed


@pytest.mark.slow
def test_a_program_in_training_mode_is_converted_for_inference(caplog):
    module = Small().stem
    model = netconv.convert(torch.export.export(module, (torch.randn(3, 4),)))
    assert "exported in training mode" in caplog.text
    assert netconv.validate(model, torch=module).passed
    assert netconv.validate(model).passed


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (nn.Linear(3, 3), {"example_inputs": X}, "PyTorch cannot export Linear: .*same reduction dim"),
        (nn.ReLU(), {"example_inputs": {"x": X}}, "do not fit ReLU.forward"),
        (nn.ReLU(), {"example_inputs": 3}, "hold no tensor"),
        (nn.ReLU(), {"example_inputs": X, "dynamic_axes": {"inputs": {1: "n"}}}, "Did you mean 'input'"),
        (nn.ReLU(), {"example_inputs": X, "dynamic_axes": {"input": {2: "n"}}}, "needs an axis 2"),
        (Applying(lambda x: x if x.sum() > 0 else -x), {"example_inputs": X}, "data-dependent"),
        pytest.param(Counting(), {"example_inputs": X}, "changes the buffer 'calls'", marks=pytest.mark.slow),
        ("m.onnx", {"example_inputs": X}, "go with a PyTorch module"),
    ],
)
def test_what_cannot_be_exported_gets_one_error(source, options, message, capfd):
    with pytest.raises(netconv.NetconvError, match=message):
        netconv.convert(source, **options)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_pytorch_is_optional(tmp_path):
    (tmp_path / "m.pt2").write_bytes(b"PK")
    script = "import sys; sys.modules['torch'] = None; import netconv; netconv.Trainer; netconv.convert(sys.argv[1])"
    finished = subprocess.run([sys.executable, "-c", script, tmp_path / "m.pt2"], capture_output=True, text=True)
    assert "pip install torch onnxscript" in finished.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0", "vit_tiny_patch16_224"])
def test_a_timm_model_validates_at_another_batch(name):
    import timm

    torch.manual_seed(0)
    module = timm.create_model(name)
    if "vit" not in name:  # so that the running statistics fit the weights
        torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], module)
    model = netconv.convert(module, example_inputs=(torch.randn(1, 3, 224, 224),))
    assert model.layers_rewritten_by("fuse-attention" if "vit" in name else "fold-bn")
    assert netconv.validate(model, torch=module, batch=3).passed


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification", "LlamaForCausalLM", "T5EncoderModel"])
def test_a_transformer_validates_at_another_batch_and_length(kind):
    import transformers

    torch.manual_seed(0)
    module = (kind := getattr(transformers, kind))(kind.config_class(**TINY))
    example = {"attention_mask": torch.ones(1, 8, dtype=torch.int64), "input_ids": torch.randint(50, (1, 8))}
    model = netconv.convert(module, example_inputs=example, dynamic_axes={name: {1: "length"} for name in example})
    inputs = {"input_ids": np.arange(33).reshape(3, 11), "attention_mask": np.tri(3, 11, 5, np.int64)}
    assert netconv.validate(model, torch=module, inputs=inputs).passed
    outputs = netconv.Session(model).run(inputs)
    expected = module.eval()(**{name: torch.tensor(array) for name, array in inputs.items()})
    for name, values in outputs.items():
        assert_close(values, expected[name].detach().numpy(), 1e-4)
