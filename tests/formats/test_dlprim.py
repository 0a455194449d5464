import json
import struct
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import netconv
from tests.support.graphs import assert_agrees, assert_close, make_model, norm_weights, random_feeds
from tests.support.public_models import model_path

EVERY_OPERATOR = make_model(
    "(float[N,4,9,8] x) => (float[] y, float[] z)",
    """a = Conv<pads=[1,2,1,2], dilations=[1,2], group=2>(x, w, b) r = Clip(a, zero, six)
       n = BatchNormalization<epsilon=0.1>(r, gamma, beta, mean, variance) h = Clip(n, zero)
       s = Sub(k, h) t = Tanh(s) u = ConvTranspose<strides=[2,2], pads=[1,0,1,0], output_padding=[1,0]>(t, v)
       p = MaxPool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(u)
       q = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(p)
       g = GlobalAveragePool(q) e = Sigmoid(g) m = Mul(q, e) j = Concat<axis=-3>(m, p) c = Slice(j, back, end, one)
       o = Abs(c) z = Softmax<axis=1>(o) d = ReduceMean<axes=[2]>(c) f = Flatten(d)
       l = Gemm<alpha=0.5, beta=2.0>(f, dense, bias) y = LogSoftmax(l)""",
    w=(6, 2, 3, 3), b=(6,), k=(6, 1, 1), v=(6, 3, 3, 2), dense=(32, 5), bias=(1, 5), zero=0.0, six=6.0,
    back=[-4], end=[99], one=[1], **norm_weights(6),
)  # fmt: skip


def operator(name, kind, inputs, output, *params, **options):
    return {"name": name, "type": kind, "inputs": inputs, "outputs": [output], "params": params, "options": options}


def handwritten():
    """In the library's own manner: in place, with default names, single numbers for pairs, and no Flatten."""
    return {
        "inputs": [{"name": "data", "shape": [2, 3, 8, 6]}],
        "outputs": ["prob", {"name": "loss", "loss_weight": 1}],
        "operators": [
            operator("conv", "Convolution2D", ["data"], "t", channels_out=4, kernel=3, pad=1, activation="relu6"),
            operator("bn", "BatchNorm", ["t"], "t", "a/mean", "auto", affine=False),
            operator("pool", "Pooling2D", ["t"], "p", kernel=3, pad=1, mode="avg", count_include_pad=0),
            operator("act", "Activation", ["t"], "t", activation="tanh"),
            operator("max", "Elementwise", ["t", "p"], "t", operation="max", coef1=2, coef2=-1),
            operator("fc", "InnerProduct", ["t"], "prob", outputs=5, bias=False),
            operator("softmax", "Softmax", ["prob"], "prob"),
            operator("sign", "Threshold", ["p"], "s", threshold=0.1),
            operator("count", "Reduction", ["s"], "s", start_axis=2, output_scale=0.5),
            operator("squeeze", "Squeeze", ["s"], "loss"),
        ],
    }


def weights_for_it():
    shapes = {"conv.0": (4, 3, 3, 3), "conv.1": (4,), "a/mean": (4,), "bn.1": (4,), "fc.0": (5, 192)}
    weights = {name: np.random.default_rng(len(shape)).normal(0, 0.3, shape) for name, shape in shapes.items()}
    return {name: np.float32(abs(values) + 1 if name == "bn.1" else values) for name, values in weights.items()}


def write_dlp(path, weights):
    starts = np.cumsum([0, *(values.nbytes for values in weights.values())]).tolist()
    tensors = {
        name: {"shape": values.shape, "dtype": "float", "start": start, "size": values.nbytes}
        for (name, values), start in zip(weights.items(), starts, strict=False)
    }
    header = json.dumps({"tensors": tensors}).encode()
    path.write_bytes(
        b"DLPW" + struct.pack(">i", len(header)) + header + b"".join(map(np.ndarray.tobytes, weights.values()))
    )


@pytest.fixture
def described(tmp_path):
    (tmp_path / "net.js").write_text(json.dumps(handwritten()))
    return tmp_path / "net.js"


@pytest.mark.parametrize("suffix", [".dlp", ".h5"])
def test_a_handwritten_network_means_what_its_manual_says(suffix, described):
    if suffix == ".dlp":
        write_dlp(described.with_suffix(suffix), weights_for_it())
    else:
        with h5py.File(described.with_suffix(suffix), "w") as file:
            file.update(weights_for_it())
    w, x = {name: torch.tensor(values) for name, values in weights_for_it().items()}, 9 * torch.randn(2, 3, 8, 6)
    t = functional.relu6(functional.conv2d(x, w["conv.0"], w["conv.1"], padding=1))
    t = functional.batch_norm(t, w["a/mean"], w["bn.1"])
    p = functional.avg_pool2d(t, 3, 1, 1, count_include_pad=False)
    outputs = netconv.Session(netconv.convert(described)).run({"data": x.numpy()})
    assert_close(outputs["prob"], (torch.max(2 * t.tanh(), -p).flatten(1) @ w["fc.0"].T).softmax(1).numpy())
    assert_close(outputs["loss"], (0.5 * (p > 0.1).sum((2, 3))).numpy())


def test_only_timing_works_without_weights(described, cli):
    timed = cli("bench", described, "--iters", 1, "--vs", "onnxruntime", "--json")
    assert (timed.json["batch"], "random ones are used" in timed.err) == (2, True)
    for command in ("run", "validate", "convert", "report"):
        assert "net.dlp or net.h5" in cli(command, described, status=2).err


def test_two_weights_files_must_agree(described, cli):
    write_dlp(described.with_suffix(".dlp"), weights_for_it())
    with h5py.File(described.with_suffix(".h5"), "w") as file:
        file.update(weights_for_it())
    cli("validate", described, "--per-layer")
    assert "would overwrite the source" in cli("convert", described, status=2).err
    write_dlp(described.with_suffix(".dlp"), weights_for_it() | {"conv.1": np.ones(4, np.float32)})
    assert "hold different weights" in cli("run", described, status=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ops: ops[0]["options"].update(strides=2), "Layer 'conv' (Convolution2D): options.strides"),
        (lambda ops: ops[0]["options"].update(channels_in=5), "its channels_in is 5, and its input has 3"),
        (lambda ops: ops[0]["options"].update(kernel=99), "larger than the padded input"),
        (lambda ops: ops[0].update(type="Convolution"), "Did you mean 'Convolution2D'"),
        (lambda ops: ops[2].update(inputs=["later"]), "nothing before defines the tensor 'later'"),
        (lambda ops: ops[5]["options"].update(outputs=6), "holds no 'fc.0' of shape [6, 192]"),
        (lambda ops: ops[-1].update(type="SoftmaxWithLoss"), "--outputs"),
    ],
)
def test_a_wrong_description(change, message, described, cli):
    write_dlp(described.with_suffix(".dlp"), weights_for_it())
    change((network := handwritten())["operators"])
    described.write_text(json.dumps(network))
    assert message in cli("run", described, status=2).err


@pytest.mark.parametrize(("written", "other"), [("flat", "abs"), ("abs", "flat")])
def test_a_write_in_place_reaches_every_shape_of_the_tensor(written, other, described, cli):
    operators = [
        operator("a", "Abs", ["data"], "abs"),
        operator("f", "Flatten", ["abs"], "flat"),
        operator("squash", "Activation", [written], written, activation="tanh"),
    ]
    network = {"inputs": [{"name": "data", "shape": [2, 3, 4]}], "operators": operators}
    described.write_text(json.dumps(network | {"outputs": [other]}))
    assert f"{other!r} is read after 'squash'" in cli("run", described, status=2).err
    described.write_text(json.dumps(network | {"outputs": [written]}))
    x = torch.randn(2, 3, 4)
    result = netconv.Session(netconv.convert(described)).run({"data": x.numpy()})[written]
    assert_close(result.ravel(), x.abs().tanh().numpy().ravel())


@pytest.mark.parametrize("flags", [[], ["--passes", "none", "--h5", "w.h5"]])
def test_every_operator_survives_a_round_trip(flags, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(EVERY_OPERATOR, "m.onnx")
    cli("convert", "m.onnx", "--format", "dlprim", "--batch", 3, *flags)
    assert_agrees(netconv.Session(netconv.convert("m.js")), EVERY_OPERATOR, random_feeds(EVERY_OPERATOR))
    operators = {each["name"]: each for each in json.loads(Path("m.js").read_text())["operators"]}
    activations = [operators[name]["options"].get("activation") for name in "as"]
    assert activations == ([None, None] if flags else ["relu6", "tanh"])


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        ([], ["model_dp.dlp", "model_dp.js"]),
        (["--js", "a.js", "--h5", "b.h5"], ["a.js", "b.h5", "model_dp.dlp"]),
        (["--js=a.json", "--dlp=sub/c.dlp"], ["a.json", "c.dlp"]),
    ],
)
def test_the_flags_of_onnx2dp(flags, files, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(EVERY_OPERATOR, "m.onnx")
    written = cli("convert", "--model", "m.onnx", *flags, "--validate", "--json").json["files"]
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == sorted([*files, "m.onnx"])
    Path(written[-1]).write_bytes(Path(written[-1]).read_bytes()[:-1] + b"\x01")
    assert "is damaged" in cli("run", written[0], status=2).err


def test_one_error_lists_what_it_cannot_express(tmp_path, cli):
    body = "a = Conv<pads=[0,0,1,1]>(x, w) b = Elu(a) y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(b)"
    onnx.save(make_model("(float[1,2,6,6] x) => (float[] y)", body, w=(2, 2, 2, 2)), tmp_path / "m.onnx")
    error = cli("convert", tmp_path / "m.onnx", "--format", "dlprim", status=2).err
    assert all(part in error for part in ("Conv, with uneven padding: 'a'", "Elu: 'b'", "with dilation: 'y'"))
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2"])
def test_the_benchmark_networks_survive_a_round_trip(name, tmp_path, cli, record_property):
    cli("convert", model_path(name), "-o", tmp_path / "m.js", "--batch", 2)
    report = cli("validate", tmp_path / "m.js", "--onnx", model_path(name), "--tolerance", 1e-4, "--json").json
    record_property("max_error", report["references"][0]["outputs"][0]["max_error"])
    assert report["passed"]


def test_converting_beside_a_description_leaves_it_readable(described, cli):
    write_dlp(described.with_suffix(".dlp"), weights_for_it())
    for _ in range(2):
        assert "PASS" in cli("convert", described, "--validate").out


def test_renamed_and_copied_descriptions(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(EVERY_OPERATOR, "m.onnx")
    cli("convert", "m.onnx", "-o", "a.js")
    Path("b.js").write_bytes(Path("a.js").read_bytes())
    Path("b.dlp").write_bytes(Path("a.dlp").read_bytes()[:-1] + b"\x01")
    assert "hold different weights" in cli("run", "b.js", status=2).err
    Path("a.dlp").rename("c.dlp")
    assert "b.dlp is damaged" in cli("run", "b.js", status=2).err
    Path("c.dlp").replace("b.dlp")
    cli("validate", "b.js", "--onnx", "m.onnx")
