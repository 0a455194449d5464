"""Each rule against autograd in float64, on random shapes. Every input of the layer under test is a weight."""

import random

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional as f

import netconv
from netconv.workflows.training.backward import RULES
from tests.support.graphs import assert_close, make_model

UNARY = {
    "Abs": torch.abs,
    "Celu<alpha=0.7>": lambda x: f.celu(x, 0.7),
    "Cos": torch.cos,
    "Elu<alpha=0.7>": lambda x: f.elu(x, 0.7),
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Gelu": f.gelu,
    'Gelu<approximate="tanh">': lambda x: f.gelu(x, approximate="tanh"),
    "HardSigmoid<alpha=0.4>": lambda x: (0.4 * x + 0.5).clamp(0, 1),
    "HardSwish": f.hardswish,
    "LeakyRelu<alpha=0.2>": lambda x: f.leaky_relu(x, 0.2),
    "LeakyRelu<alpha=-0.2>": lambda x: f.leaky_relu(x, -0.2),
    "Mish": f.mish,
    "Neg": torch.neg,
    "Relu": torch.relu,
    "Selu": f.selu,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Softplus": f.softplus,
    "Softsign": f.softsign,
    "Swish<alpha=1.5>": lambda x: x * torch.sigmoid(1.5 * x),
    "Tanh": torch.tanh,
    "ThresholdedRelu<alpha=0.3>": lambda x: f.threshold(x, 0.3, 0),
    "Identity": lambda x: x,
    "Dropout": lambda x: x,
    "Cast<to=1>": lambda x: x,
    "Softmax<axis=1>": lambda x: x.softmax(1),
    "Softmax": lambda x: x.softmax(-1),
    "LogSoftmax<axis=2>": lambda x: x.log_softmax(2),
    "GlobalAveragePool": lambda x: x.mean((2, 3), True),
    "GlobalMaxPool": lambda x: x.amax((2, 3), True),
    "Flatten<axis=2>": lambda x: x.flatten(0, 1).flatten(1),
    "Transpose<perm=[2,0,3,1]>": lambda x: x.permute(2, 0, 3, 1),
    "Trilu<upper=0>": torch.tril,
}
BINARY = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Max": torch.maximum, "Min": torch.minimum}
BINARY |= {"Sum": torch.add, "Mean": lambda a, b: (a + b) / 2}
REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceSumSquare": lambda x, *rest: (x * x).sum(*rest),
    "ReduceL1": lambda x, *rest: x.abs().sum(*rest),
    "ReduceL2": lambda x, *rest: (x * x).sum(*rest).sqrt(),
}


def sizes(pick, *choices):
    return tuple(map(pick, choices))


def image(pick, channels=None):
    return sizes(pick, [1, 2, 3], [channels] if channels else [1, 3, 16, 21], [6, 7, 9], [6, 8, 11])


def unary(op):
    return lambda pick: (f"y = {op}(a)", UNARY[op], {"a": image(pick)})


def binary(op):
    def case(pick):
        shape = image(pick)
        a, b = (tuple(pick([extent, extent, 1]) for extent in shape[start:]) for start in (0, pick([0, 1, 3])))
        return f"y = {op}(a, b)", BINARY[op], {"a": a, "b": b}

    return case


def reduction(op):
    def case(pick):
        axes, keeps = pick([[1], [-1], [0, 2], [3, 1]]), pick([False, True])
        body = f"y = {op}<keepdims={int(keeps)}>(a, axes)"
        return body, lambda a: REDUCTIONS[op](a, axes, keeps), {"a": image(pick), "axes": axes}

    return case


def convolution(groups, inputs, outputs, *, transposed=False):
    def case(pick):
        rank, count = pick([1, 2, 2, 2, 3]), pick(groups)
        size, strides, dilations = (sizes(pick, *[own] * rank) for own in ([1, 2, 3, 3], [1, 1, 2, 3], [1, 1, 2]))
        if pick([True, False]):
            size, strides, dilations = (3,) * rank, (1,) * rank, (1,) * rank
        pads, ins, outs = [pick(range(taps)) for taps in size], pick(inputs), pick(outputs)
        options = f"group={count}, strides={[*strides]}, dilations={[*dilations]}, pads={pads * 2}"
        shapes = {"a": (pick([1, 3]), count * ins, *sizes(pick, *[[5, 8, 9]] * rank))}
        shapes |= {"w": (count * ins, outs, *size) if transposed else (count * outs, ins, *size), "b": (count * outs,)}
        keywords = {"stride": strides, "padding": pads, "dilation": dilations, "groups": count}
        if transposed:
            keywords["output_padding"] = [pick(range(stride)) for stride in strides]
            options += f", output_padding={keywords['output_padding']}"
        function = getattr(f, f"conv{'_transpose' * transposed}{rank}d")
        return f"y = Conv{'Transpose' * transposed}<{options}>(a, w, b)", lambda *x: function(*x, **keywords), shapes

    return case


def same_padding(pick):
    def reference(a, w):
        return f.conv2d(f.pad(a, (0, 1, 0, 1)), w, stride=2)

    return (
        'y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(a, w)',
        reference,
        {"a": (2, 3, 8, 6), "w": (pick([5, 32]), 3, 3, 3)},
    )


def pool(op):
    def case(pick):
        size, strides, rounds_up, counts = (
            *(sizes(pick, own, own) for own in ([2, 3], [1, 2, 3])),
            pick([0, 1]),
            pick([0, 1]),
        )
        pads, gap = [pick([0, taps // 2]) for taps in size], 1 if rounds_up else pick([1, 2])
        options = f"kernel_shape={[*size]}, strides={[*strides]}, pads={pads * 2}, ceil_mode={rounds_up}"
        if op == "MaxPool":  # whole numbers make ties, which go to the first
            whole = np.float32(np.random.default_rng(0).integers(-2, 3, image(pick)))
            body = f"y = MaxPool<{options}, dilations=[{gap},{gap}]>(a)"
            return body, lambda a: f.max_pool2d(a, size, strides, pads, gap, bool(rounds_up)), {"a": whole}
        body = f"y = AveragePool<{options}, count_include_pad={counts}>(a)"
        return body, lambda a: f.avg_pool2d(a, size, strides, pads, bool(rounds_up), bool(counts)), {"a": image(pick)}

    return case


def gemm(pick):
    (m, k, n), (trans_a, trans_b) = sizes(pick, *[[1, 5, 40]] * 3), sizes(pick, [0, 1], [0, 1])
    shapes = {"a": (k, m) if trans_a else (m, k), "b": (n, k) if trans_b else (k, n), "c": pick([(n,), (m, 1), (m, n)])}
    body = f"y = Gemm<alpha=0.5, beta=2.0, transA={trans_a}, transB={trans_b}>(a, b, c)"
    return body, lambda a, b, c: 0.5 * (a.T if trans_a else a) @ (b.T if trans_b else b) + 2 * c, shapes


def matmul(pick):
    m, k, n = sizes(pick, *[[2, 5, 33]] * 3)
    a, b = pick(
        [((3, m, k), (k, n)), ((2, 1, m, k), (3, k, n)), ((k,), (2, k, n)), ((2, m, k), (k,)), ((m, k), (2, k, n))]
    )
    return "y = MatMul(a, b)", torch.matmul, {"a": a, "b": b}


def resize(pick):
    mode, corners = pick([("nearest", None), ("bilinear", False), ("bilinear", True), ("bicubic", False)])
    transformation = {None: "asymmetric", False: "half_pixel", True: "align_corners"}[corners]
    options = (
        f'mode="{mode.removeprefix("bi")}", nearest_mode="floor", coordinate_transformation_mode="{transformation}"'
    )
    shape = image(pick)
    if pick([True, False]):
        given, target, keywords = ", t", [1.0, 1.0, 2.0, 3.0], {"scale_factor": (2, 3)}
    else:
        given, target, keywords = ", , t", [*shape[:2], 4, 13], {"size": (4, 13)}
    reference = lambda a: f.interpolate(a, mode=mode, align_corners=corners, **keywords)  # noqa: E731
    return f"y = Resize<{options}>(a, {given})", reference, {"a": shape, "t": target}


def padding(pick):
    mode = pick(["constant", "reflect", "replicate", "circular"])
    body = f'y = Pad<mode="{ {"replicate": "edge", "circular": "wrap"}.get(mode, mode) }">(a, p)'
    return body, lambda a: f.pad(a, (3, 0, 1, 2), mode), {"a": image(pick), "p": [0, 0, 1, 3, 0, 0, 2, 0]}


def normalization(op, reference, axis):
    def case(pick):
        shape = image(pick, 6)
        vectors = dict.fromkeys("gb" if "RMS" not in op else "g", shape[axis:] if axis != 1 else (6,))
        return f"y = {op}(a, {', '.join(vectors)})", reference, {"a": shape, **vectors}

    return case


def batch_norm(pick):
    shape = image(pick)[: pick([3, 4])]
    vectors = {"g": shape[1:2], "b": shape[1:2], "m": shape[1:2], "v": np.ones(shape[1], np.float32)}
    reference = lambda a, g, b, m, v: f.batch_norm(a + 100, None, None, g, b, True)  # noqa: E731
    return "s = Add(a, far)  y = BatchNormalization(s, g, b, m, v)", reference, {"a": shape, **vectors, "far": 100.0}


def fixed(body, reference, **others):
    """`a` is an image of 8 channels."""
    return lambda pick: (body, reference, {"a": (*image(pick, 8)[:2], 6, 8), **others})


def positive(a):
    return a.abs() + 0.5


POSITIVE = "m = Abs(a)  p = Add(m, half)"
PLACES = np.array([[0, -1], [2, 0]])
CASES = {
    **{op: unary(op) for op in UNARY},
    **{op: binary(op) for op in BINARY},
    **{op: reduction(op) for op in REDUCTIONS},
    "Conv": convolution([1], [1, 3, 16, 37], [1, 5, 16, 70]),
    "Conv in groups": convolution([2, 3], [1, 3, 16], [2, 5, 16]),
    "Conv depthwise": convolution([3, 16, 21], [1], [1]),
    "Conv with auto_pad": same_padding,
    "ConvTranspose": convolution([1, 1, 2], [1, 3, 16], [1, 5, 16], transposed=True),
    "MaxPool": pool("MaxPool"),
    "AveragePool": pool("AveragePool"),
    "Gemm": gemm,
    "MatMul": matmul,
    "Resize": resize,
    "Pad": padding,
    "BatchNormalization": batch_norm,
    "LayerNormalization": normalization(
        "LayerNormalization<axis=2>", lambda a, g, b: f.layer_norm(a, g.shape, g, b), 2
    ),
    "RMSNormalization": normalization("RMSNormalization", lambda a, g: f.rms_norm(a, g.shape, g, 1e-5), 3),
    "GroupNormalization": normalization(
        "GroupNormalization<num_groups=2>", lambda a, g, b: f.group_norm(a, 2, g, b), 1
    ),
    "InstanceNormalization": normalization("InstanceNormalization", lambda a, g, b: f.group_norm(a, 6, g, b), 1),
    "Clip": fixed("y = Clip(a, low, half)", lambda a: a.clamp(-1, 0.5), low=-1.0, half=0.5),
    "Clip below": fixed("y = Clip(a, half)", lambda a: a.clamp(0.5), half=0.5),
    "Div": fixed(f"{POSITIVE}  y = Div(b, p)", lambda a, b: b / positive(a), b=(8,), half=0.5),
    "Pow": fixed(f"{POSITIVE}  y = Pow(p, b)", lambda a, b: positive(a) ** b, b=(8,), half=0.5),
    "Pow of 3": fixed("y = Pow(a, three)", lambda a: a**3, three=3),
    "Log": fixed(f"{POSITIVE}  y = Log(p)", lambda a: positive(a).log(), half=0.5),
    "Sqrt": fixed(f"{POSITIVE}  y = Sqrt(p)", lambda a: positive(a).sqrt(), half=0.5),
    "Reciprocal": fixed(f"{POSITIVE}  y = Reciprocal(p)", lambda a: 1 / positive(a), half=0.5),
    "ReduceLogSum": fixed(
        f"{POSITIVE}  y = ReduceLogSum(p)", lambda a: positive(a).sum((0, 1, 2, 3), True).log(), half=0.5
    ),
    "PRelu": fixed("y = PRelu(a, b)", lambda a, b: f.prelu(a, b.ravel()), b=(8, 1, 1)),
    "Where": fixed("c = Greater(a, b)  t = Neg(a)  y = Where(c, t, b)", lambda a, b: torch.where(a > b, -a, b), b=(8,)),
    "CastLike": fixed("y = CastLike(a, half)", lambda a: a, half=0.5),
    "CumSum": fixed("y = CumSum<exclusive=1>(a, two)", lambda a: a.cumsum(2) - a, two=2),
    "Concat": fixed("t = Tanh(a)  y = Concat<axis=-3>(a, t, a)", lambda a: torch.cat([a, a.tanh(), a], 1)),
    "Split": fixed("p, y, q = Split<axis=1>(a, parts)", lambda a: a[:, 1:4], parts=[1, 3, 4]),
    "Slice": fixed(
        "y = Slice(a, s, e, axes, t)",
        lambda a: a[:, 1:7:2].flip(3)[..., :7],
        s=[1, -1],
        e=[7, 0],
        axes=[1, -1],
        t=[2, -1],
    ),
    "Gather": fixed("y = Gather<axis=2>(a, i)", lambda a: a[:, :, PLACES], i=PLACES),
    "Gather of one": fixed("y = Gather<axis=1>(a, i)", lambda a: a[:, -2], i=-2),
    "GatherElements": fixed("y = GatherElements<axis=3>(a, i)", lambda a: a[:1, :1, :1, [3, 3, 0]], i=[[[[3, 3, 0]]]]),
    "GatherND": fixed("y = GatherND(a, i)", lambda a: a[[0, 0, 0], [1, 5, 1]], i=[[0, 1], [0, 5], [0, 1]]),
    "Reshape": fixed("y = Reshape(a, s)", lambda a: a.reshape(-1, 4, 3), s=[-1, 4, 3]),
    "Squeeze": fixed("u = Unsqueeze(a, s)  t = Tanh(u)  y = Squeeze(t, s)", torch.tanh, s=[2]),
    "Unsqueeze": fixed("y = Unsqueeze(a, s)", lambda a: a[:, None], s=[1]),
    "Expand": fixed("y = Expand(b, s)", lambda a, b: b.expand(2, 3, 5), b=(3, 1), s=[2, 1, 5]),
    "Tile": fixed("y = Tile(a, s)", lambda a: a.repeat(2, 1, 1, 3), s=[2, 1, 1, 3]),
    "DepthToSpace": fixed('y = DepthToSpace<blocksize=2, mode="CRD">(a)', lambda a: f.pixel_shuffle(a, 2)),
    "SpaceToDepth": fixed(
        "s = SpaceToDepth<blocksize=2>(a)  t = Tanh(s)  y = DepthToSpace<blocksize=2>(t)", torch.tanh
    ),
}
VARIED = ("Conv", "Gemm", "MatMul", "Resize", "Pad", "MaxPool", "AveragePool", "BatchNormalization")


def test_every_rule_has_a_case():
    assert {name.split("<")[0].split()[0] for name in CASES} == set(RULES)


def cases():
    for name in CASES:
        for seed in range(24 if name.startswith(VARIED) else 3):
            is_quick = seed == 0 or (seed == 2 and name.startswith(VARIED))  # the second is for the GPU kernels
            yield pytest.param(name, seed, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "seed"), list(cases()))
def test_against_autograd(name, seed, tmp_path):
    body, reference, weights = CASES[name](random.Random(f"{name}{seed}").choice)
    model = make_model("(float[1] x) => (z)", f"{body}  z = Mul(y, x)", 24, **weights)
    onnx.save(model, tmp_path / "m.onnx")
    given = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    trained = [
        key for key, value in weights.items() if isinstance(value, tuple) or np.asarray(value).dtype == np.float32
    ]
    tensors = {key: torch.tensor(given[key], dtype=torch.float64, requires_grad=True) for key in trained}
    y = reference(*tensors.values())
    labels = np.random.default_rng(1).standard_normal(y.shape, np.float32)
    f.mse_loss(y, torch.tensor(labels, dtype=torch.float64)).backward()
    options = {"kernel_family": "gpu" if seed % 3 == 2 else "cpu"}
    if name.startswith(("Cast", "Dropout")):  # the pass would remove them
        options["disable_pass"] = ["simplify"]
    trainer = netconv.Trainer(tmp_path / "m.onnx", loss="mse", **options)
    gradients = trainer.gradients({"x": np.ones(1, np.float32)}, labels)
    expected = {key: tensor.grad.float().numpy() for key, tensor in tensors.items() if tensor.grad is not None}
    assert gradients.keys() == expected.keys()
    for key, gradient in expected.items():
        assert_close(gradients[key], gradient, 1e-4)
