"""A damaged file of format version 2 is either used or gets netconv's own error, from loading to running."""

import contextlib
import copy
import json
import random

import numpy as np
import onnx
import pytest

import netconv
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import convert_with
from tests.formats.test_fuzzing import places
from tests.support.graphs import make_model

LOOP = """
y, rows = Loop<body = step (int64 i, bool c, float[2,3] a) => (bool d, float[2,3] b, float[2,3] row) {
    d = Identity(c) s = Add(a, x) b = Relu(s)
    row = If<then_branch = yes () => (float[2,3] p) { p = Neg(a) },
             else_branch = no () => (float[2,3] q) { q = Identity(x) }>(flag)
}>(twice, true, x)
"""
SCAN = """
last, y = Scan<num_scan_inputs=1, scan_input_axes=[0], scan_output_directions=[1],
    body = step (float[3] a, float[3] row) => (float[3] b, float[3] c) { b = Add(a, row) c = Neg(b) }>(zeros, x)
"""
SEQUENCES = """
empty = SequenceEmpty<dtype=1>()
all = Loop<body = step (int64 i, bool c, seq(float[2,3]) s) => (bool d, seq(float[2,3]) t) {
    d = Identity(c) t = SequenceInsert(s, x)
}>(twice, true, empty)
each = SequenceMap<body = negate (float[2,3] a) => (float[2,3] b) { b = Neg(a) }>(all)
y = ConcatFromSequence<axis=0>(each) some = Optional(x) none = Optional<type=float[2]>() has = OptionalHasElement(none)
"""
QUANTIZED = """
q = QuantizeLinear(x, scale, zero) d = DequantizeLinear(q, scale, zero)
w = DequantizeLinear<axis=0, block_size=2>(codes, scales) y = MatMul(d, w)
"""
COUNTS = {"twice": np.array(2), "true": np.array(True)}
CODES = np.arange(-6, 6).reshape(4, 3).astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
MODELS = {
    "loop": make_model("(float[2,3] x, bool flag) => (float[2,3] y, float[2,2,3] rows)", LOOP, 21, **COUNTS),
    "scan": make_model("(float[2,3] x) => (float[3] last, float[2,3] y)", SCAN, 21, zeros=[0.0] * 3),
    "sequences": make_model(
        "(float[2,3] x) => (float[4,3] y, seq(float[2,3]) all, optional(float[2,3]) some, bool has)",
        SEQUENCES,
        21,
        **COUNTS,
    ),
    "quantized": make_model(
        "(float[2,4] x) => (float[2,3] y)",
        QUANTIZED,
        21,
        scale=0.1,
        zero=np.array(3, np.int8),
        codes=CODES,
        scales=(2, 3),
    ),
    "opaque": make_model("(float[2] x) => (float[2] y)", 'y = custom.Unknown<mode="a", sizes=[1,2]>(x)'),
    "training": make_model(
        "(float[2,2,4,4] x) => (float[2,8] y)",
        "c = Conv(x, w) r = LeakyRelu(c) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) y = Flatten(p)",
        w=(2, 2, 1, 1),
    ),
}
MODELS["opaque"].opset_import.add(domain="custom", version=1)
OTHERS = {
    int: [-1, 0, 1, 2, 99, 2**40],
    str: ["", "x", "y", "int64", "string", "Loop", "If", "Scan", "Relu"],
    list: [[], [0], [""], [99, -1]],
    dict: [{}],
}


def damages(document):
    """Each value is dropped, repeated or replaced. Yields the number of its place, and what happens there."""
    for number, (owner, key) in enumerate(places(document)):
        yield number, "drop", None
        if isinstance(owner, list):
            yield number, "repeat", None
        for value in (None, *OTHERS.get(type(owner[key]), [1])):
            if value != owner[key]:
                yield number, "replace", value


def damaged(document, number, action, value):
    document = copy.deepcopy(document)
    owner, key = list(places(document))[number]
    if action == "drop":
        del owner[key]
    elif action == "repeat":
        owner.insert(key, owner[key])
    else:
        owner[key] = value
    return document


def converted(name, folder):
    """The JSON, without the records of the conversion, and inputs for it."""
    onnx.save(MODELS[name], folder / "m.onnx")
    model = convert_with(folder / "m.onnx", ConvertOptions(train=name == "training"), is_for_onnx=False)
    netconv.save(model, folder / "m.json")
    document = json.loads((folder / "m.json").read_text())
    assert document["version"] == 2
    feeds = {t.name: np.ones(t.shape, t.dtype) for t in model.graph.inputs if t.name not in model.training_states}
    return {key: document[key] for key in document if key not in ("decisions", "source_layers", "source")}, feeds


def use(path, feeds):
    model = netconv.load(path)
    netconv.save(model, path.with_name("again.json"))
    with contextlib.suppress(netconv.NetconvError):
        netconv.save(model, path.with_name("again.onnx"))
    if not any(node.op == "Loop" and not node.inputs[0].name for node in model.graph.nodes):  # it would never end
        netconv.Session(model).run(feeds)


@pytest.mark.parametrize("count", [60, pytest.param(None, marks=pytest.mark.slow)], ids=["some", "all"])
@pytest.mark.parametrize("name", MODELS)
def test_each_damage_is_harmless_or_explained(name, count, tmp_path):
    (document, feeds), path, crashes = converted(name, tmp_path), tmp_path / "damaged.json", {}
    path.write_text(json.dumps(document))
    with pytest.raises(netconv.NetconvError, match="cannot run") if name == "opaque" else contextlib.nullcontext():
        use(path, feeds)
    chosen = list(damages(document))
    for damage in random.Random(0).sample(chosen, count) if count else chosen:
        path.write_text(json.dumps(damaged(document, *damage)))
        try:
            use(path, feeds)
        except netconv.NetconvError:
            pass
        except Exception as error:
            crashes[damage[0], str(damage[1:])] = repr(error)
    assert crashes == {}
