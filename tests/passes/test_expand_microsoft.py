"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import netconv
from tests.support.graphs import assert_agrees, convert, decisions, make_model, operators, random_feeds

RANDOM = np.random.default_rng(0)
ANGLES = RANDOM.random((40, 4), np.float32) * 6
WEIGHTS = {
    **{"w": (16, 48), "wide": (16, 56), "b48": (48,), "b56": (56,), "g": (16,), "b": (16,), "c": (16,), "m": (16, 5)},
    **{"words": (9, 16), "places": (12, 16), "kinds": (2, 16), "f": (4, 3, 3, 3), "b4": (4,), "b5": (5,)},
    **{"cos": np.cos(ANGLES), "sin": np.sin(ANGLES), "cos2": np.cos(ANGLES[:, :2]), "sin2": np.sin(ANGLES[:, :2])},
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


@pytest.mark.parametrize(
    ("operands", "options"),
    [
        ("q, k, v", ""),
        ("packed, , ", ", do_rotary=1, local_window_size=3"),
        ("q, k, v", ", do_rotary=1, rotary_interleaved=1, softcap=0.5, scale=0.7"),
    ],
)
def test_grouped_queries_with_growing_and_with_fixed_caches(operands, options):
    inputs = "float[B,S,64] q, float[B,S,32] k, float[B,S,32] v, float[B,S,128] packed, int32[B] last, int32 total"
    body = f"y, nk, nv = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{options}>({operands}, pk, pv, last, total"
    angles = RANDOM.random((40, 8), np.float32) * 6
    model = contrib_model(f"{inputs}, {PAST.replace('8', '16')}", body + (", turn_cos, turn_sin)" if options else ")"))
    for name, table in (("turn_cos", np.cos(angles)), ("turn_sin", np.sin(angles))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(table, name))
    session = netconv.Session(converted := convert(model))
    assert any("Softmax+MatMul" in group for group in operators(converted))
    # A prompt; a token; more tokens; items of different lengths; a cache with room to spare.
    for tokens, past, last in (
        (5, 0, [4, 4]),
        (1, 5, [5, 5]),
        (3, 6, [8]),
        (1, 7, [7, 4]),
        (1, 12, [6, 2]),
        (4, 12, [3]),
    ):
        feeds = random_feeds(model, B=len(last), S=tokens, P=past)
        assert_agrees(
            session, model, feeds | {"last": np.int32(last), "total": np.array(max(last) + 1, np.int32)}, 1e-4
        )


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
