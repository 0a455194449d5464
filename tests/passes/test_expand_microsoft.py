"""ONNX Runtime's own operators, against ONNX Runtime."""

import copy

import numpy as np
import onnx
import pytest

import netconv
from netconv.formats.native.document import stored_arrays
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    convert,
    decisions,
    make_model,
    operators,
    random_feeds,
    run_onnxruntime,
)

RANDOM = np.random.default_rng(0)
ANGLES = RANDOM.random((40, 8), np.float32) * 6
WEIGHTS = {
    **{"w": (16, 48), "wide": (16, 56), "b48": (48,), "b56": (56,), "g": (16,), "b": (16,), "c": (16,), "m": (16, 5)},
    **{"words": (9, 16), "places": (12, 16), "kinds": (2, 16), "f": (4, 3, 3, 3), "b4": (4,), "b5": (5,)},
    **{f"cos{suffix}": np.cos(ANGLES[:, :half]) for suffix, half in (("", 4), ("2", 2), ("8", 8))},
    **{f"sin{suffix}": np.sin(ANGLES[:, :half]) for suffix, half in (("", 4), ("2", 2), ("8", 8))},
    "nibbles": RANDOM.integers(0, 256, (5, 1, 8), np.uint8),
    "bytes": RANDOM.integers(-128, 128, (16, 5), np.int8),
    "step": 0.03,
    "middle": np.array(128, np.uint8),
}
X, PAST = "float[B,S,16] x", "float[B,2,P,8] pk, float[B,2,P,8] pv"
CASES = {
    "gelu": (X, "y = ms.Gelu(x)"),
    "fast gelu": (X, "y = ms.FastGelu(x, b)"),
    "bias gelu": (X, "y = ms.BiasGelu(x, b)"),
    "quick gelu": (X, "y = ms.QuickGelu<alpha=1.5>(x)"),
    "clipped convolution": (
        "float[B,3,6,6] x, float[B,4,6,6] z",
        'y = ms.FusedConv<activation="Clip", activation_params=[-1.0, 2.0], pads=[1,1,1,1]>(x, f, b4, z)',
    ),
    "leaky convolution": (
        "float[B,3,6,6] x",
        'y = ms.FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, f)',
    ),
    "gemm": (
        "float[B,16] x",
        'y = ms.FusedGemm<activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.4, alpha=0.5>(x, m, b5)',
    ),
    "product": ("float[B,16,S] x", "y = ms.FusedMatMul<transA=1, alpha=0.5>(x, m)"),
    "product by batches": (
        "float[S,B,2,3] x, float[4,B,2,3] z",
        "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, z)",
    ),
    "skip": (f"{X}, float[B,S,16] z", "y, , , sum = ms.SkipLayerNormalization(x, z, g, b, c)"),
    "skip simplified": (
        f"{X}, float[1,S,16] z",
        "y, , , sum = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, z, g, c)",
    ),
    "simplified": (X, "y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)"),
    "embedding": (
        "int32[B,S] ids, int32[B,S] mask",
        "y, lengths, sum = ms.EmbedLayerNormalization(ids, mask, words, places, kinds, g, b, mask)",
    ),
    "rotary": (f"{X}, int64[B,S] ids", "y = ms.RotaryEmbedding(x, ids, cos, sin)"),
    "rotary in part": (
        f"{X}, int64[1] ids",
        "y = ms.RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=4>(x, ids, cos2, sin2)",
    ),
    "rotary by heads": ("float[B,3,S,8] x, int64[B,S] ids", "y = ms.RotaryEmbedding<interleaved=1>(x, ids, cos, sin)"),
    "attention": (f"{X}, int32[B] lengths", "y = ms.Attention<num_heads=2>(x, w, b48, lengths)"),
    "attention with starts": (f"{X}, int32[C] bounds", "y = ms.Attention<num_heads=2, scale=0.1>(x, w, b48, bounds)"),
    "attention with more than lengths": (f"{X}, int32[D] longer", "y = ms.Attention<num_heads=2>(x, w, b48, longer)"),
    "causal across": (f"{X}, float[B,T,16] k", "y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, k, k)"),
    "attention with a bias": (
        f"{X}, int32[B,S,S] mask, float[1,2,S,S] z",
        "y = ms.Attention<num_heads=2, qkv_hidden_sizes=[16,16,24]>(x, wide, b56, mask, , z)",
    ),
    "attention with a past": (
        f"{X}, int32[B,T] mask, float[2,B,2,P,8] past",
        "y, present = ms.Attention<num_heads=2, unidirectional=1>(x, w, b48, mask, past)",
    ),
    "multi-head": (
        f"{X}, float[B,T,16] k, float[B,T,24] v, int32[B,T] mask",
        "y = ms.MultiHeadAttention<num_heads=2>(x, k, v, b56, mask)",
    ),
    "multi-head across": (
        f"{X}, float[B,2,T,8] k, float[B,2,T,8] v",
        "y = ms.MultiHeadAttention<num_heads=2>(x, k, v, b48)",
    ),
    "multi-head with a past": (
        f"{X}, float[B,S,16] k, {PAST}",
        "y, nk, nv = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, k, x, b48, , , pk, pv)",
    ),
}


def contrib_model(inputs, body, opset=14):
    outputs = ", ".join(filter(None, map(str.strip, body.partition(" = ")[0].split(","))))
    used = {name: value for name, value in WEIGHTS.items() if f" {name}," in body or f" {name})" in body}
    model = make_model(f"({inputs}) => ({outputs})", body.replace("ms.", "com.microsoft."), opset, **used)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def feeds_of(model, batch, tokens, past):
    feeds = random_feeds(model, B=batch, S=tokens, P=past, T=past + tokens, C=2 * batch)
    lengths = np.int32([tokens, max(tokens - 2, 1)][:batch])
    special = {"lengths": lengths, "bounds": np.int32([*lengths, *lengths // 2])}
    special["longer"] = np.int32([*lengths, *range(2 * batch + 2)])
    for name, array in feeds.items():
        if name == "mask":
            feeds[name] = np.int32(np.arange(array.shape[-1]) <= abs(array[..., :1]))
        elif array.dtype.kind == "i":
            feeds[name] = special.get(name, abs(array) % 9)
        else:
            array /= 8
    return feeds


@pytest.mark.parametrize("name", CASES)
def test_each_gives_onnx_runtime_s_results(name):
    model = contrib_model(*CASES[name])
    converted = convert(model)
    assert decisions(converted, "expand-microsoft", "applied")
    if "ttention" in CASES[name][1]:
        assert any("Softmax+MatMul" in group for group in operators(converted))
    session = netconv.Session(converted)
    for sizes in ((2, 5, 3), (1, 1, 6)):
        assert_agrees(session, model, feeds_of(model, *sizes), 1e-4)


def in_float16(model):
    """The model with all its floats rounded to float16, and one that has those very values in float32."""
    narrow, wide = copy.deepcopy(model), copy.deepcopy(model)
    for info in narrow.graph.input:
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for ours, theirs in zip(narrow.graph.initializer, wide.graph.initializer, strict=True):
        if ours.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(ours).astype(np.float16)
            ours.CopyFrom(onnx.numpy_helper.from_array(values, ours.name))
            theirs.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float32), ours.name))
    return narrow, wide


def assert_rounds_once(model, feeds):
    """A second rounding anywhere would move far more of the results off the nearest float16."""
    narrow, wide = in_float16(model)
    feeds = {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in feeds.items()}
    actual = netconv.Session(convert(narrow)).run(feeds)
    expected = run_onnxruntime(wide, {n: x.astype(np.float32) if x.dtype.kind == "f" else x for n, x in feeds.items()})
    for name, exact in expected.items():
        nearest = exact.astype(np.float16) if exact.dtype.kind == "f" else exact
        assert_close(actual[name], nearest, 1e-3)
        assert np.mean(actual[name] != nearest) < 0.03, name


@pytest.mark.parametrize("name", CASES)
def test_float16_is_rounded_only_in_the_results(name):
    model = contrib_model(*CASES[name])
    assert_rounds_once(model, feeds_of(model, 2, 5, 3))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (X, "y = ms.MatMulNBits<K=16, N=5, bits=4, block_size=16>(x, nibbles, b5, , , b5)"),
        ("int8[B,S,16] x", "y = ms.MatMulIntegerToFloat(x, bytes, step, b5, , , b5)"),
        ("int8[B,S,16] x", "y = ms.DequantizeLinear(x, step)"),
        (X, "y = ms.QuantizeLinear(x, step, middle)"),
    ],
)
def test_so_it_is_in_the_quantized_operators(inputs, body):
    model = contrib_model(inputs, body)
    assert_rounds_once(model, random_feeds(model, B=4, S=9))


def test_a_float16_product_may_overflow_before_it_is_scaled():
    model = contrib_model("float[1,64] x, float[64,2] z", "y = ms.FusedMatMul<alpha=0.01>(x, z)")
    assert_rounds_once(model, {"x": np.full((1, 64), 100.0), "z": np.full((64, 2), 50.0)})


def test_float16_tables_keep_their_size_and_caches_their_concat():
    model = contrib_model(*CASES["embedding"])
    (words,) = (tensor for tensor in model.graph.initializer if tensor.name == "words")
    words.CopyFrom(onnx.numpy_helper.from_array(np.ones((99, 16), np.float32), "words"))
    assert stored_arrays(convert(in_float16(model)[0]))["words"].dtype == np.float16
    cached = convert(in_float16(contrib_model(*CASES["multi-head with a past"]))[0])
    assert [y.inputs[0].inputs[0].name for y in cached.graph.outputs[1:]] == ["pk", "pv"]
    assert any("Softmax+MatMul" in group for group in operators(cached))


@pytest.mark.parametrize("declared", ["1,1", "B,1", "M,T"])
def test_a_mask_of_one_column_is_no_mask(declared):
    body = "y = ms.Attention<num_heads=2, mask_filter_value=-1e30>(x, w, b48, mask)"
    model = contrib_model(f"{X}, int32[{declared}] mask", body)
    feeds = feeds_of(model, 2, 5, 0) | {"mask": np.zeros((2 if declared == "B,1" else 1, 1), np.int32)}
    assert_agrees(netconv.Session(convert(model)), model, feeds, 1e-4)


def grouped_model(operands, options):
    inputs = "float[B,S,64] q, float[B,L,32] k, float[B,L,32] v, float[B,S,128] packed, float[1,4,S,T] z"
    body = f"y, nk, nv = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{options}>({operands})"
    return contrib_model(f"{inputs}, int32[B] last, int32 total, {PAST.replace('8', '16')}", body)


def grouped_feeds(model, tokens, keys, past, last):
    feeds = random_feeds(model, B=len(last), S=tokens, L=keys, P=past, T=max(last) + 1)
    return feeds | {"last": np.int32(last), "total": np.array(max(last) + 1, np.int32)}


# The numbers of queries, of new keys and of places in the cache, and each item's last position.
STEPS = {
    "a prompt": (5, 5, 0, [4, 4]),
    "prompts with padding": (5, 5, 0, [4, 1]),
    "a token": (1, 1, 5, [5, 5]),
    "more tokens": (3, 3, 6, [8]),
    "items of different lengths": (1, 1, 7, [7, 4]),
    "a token in a roomy cache": (1, 1, 12, [6, 2]),
    "a prompt in a roomy cache": (4, 4, 12, [3]),
    "a token in a shared cache": (1, 0, 6, [5, 2]),
    "prompts in a roomy shared cache": (5, 0, 12, [4, 1]),
}
CACHE = "pk, pv, last, total"


@pytest.mark.parametrize(
    ("operands", "options"),
    [
        (f"q, k, v, {CACHE}, , , , z", ""),
        (f"packed, , , {CACHE}, cos8, sin8", ", do_rotary=1, local_window_size=3"),
        (f"q, k, v, {CACHE}, cos8, sin8", ", do_rotary=1, rotary_interleaved=1, softcap=0.5, scale=0.7"),
        (f"q, k, v, {CACHE}, , , , z", ", softcap=2.0, local_window_size=2"),
    ],
    ids=["bias", "packed", "rotary", "capped window"],
)
def test_grouped_queries_with_growing_fixed_and_shared_caches(operands, options):
    model = grouped_model(operands, options)
    session = netconv.Session(converted := convert(model))
    assert any("Softmax+MatMul" in group for group in operators(converted))
    for tokens, keys, past, last in STEPS.values():
        if keys or "packed" not in operands:
            assert_agrees(session, model, grouped_feeds(model, tokens, keys, past, last), 1e-4)


def test_grouped_queries_in_float16():
    model = grouped_model(f"q, k, v, {CACHE}, cos8, sin8, , z", ", do_rotary=1")
    assert_rounds_once(model, grouped_feeds(model, *STEPS["more tokens"]))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = ms.Attention<num_heads=2, do_rotary=1>(x, w, b48)", "its do_rotary is 1"),
        ("y = ms.Attention<num_heads=2, novelty=1>(x, w, b48)", "it has the option novelty"),
        ("y = ms.Attention<num_heads=0>(x, w, b48)", "its options do not fit its inputs"),
        ("y = ms.QuickGelu(x, b)", "it has an input 1, 'b'"),
        ("y, mean = ms.SkipLayerNormalization(x, x, g)", "its output 'mean' is in use"),
    ],
)
def test_what_it_does_not_know_stays_and_is_refused(body, reason):
    converted = convert(contrib_model(X, body))
    assert [decision.reason for decision in decisions(converted, "expand-microsoft", "declined")] == [reason]
    with pytest.raises(netconv.NetconvError, match=r"(?s)com\.microsoft\..*'y'.*expand-microsoft"):
        netconv.Session(converted)


def test_it_can_be_switched_off_for_a_layer():
    model = contrib_model(X, "y = ms.Gelu(x)  z = ms.Gelu(y)")
    model.graph.output[0].name = "z"
    assert operators(convert(model, disable_pass=["expand-microsoft=z"])) == ["Gelu", "com.microsoft.Gelu"]
