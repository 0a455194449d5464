"""A language model of one attention layer, with a cache and tied embeddings."""

import numpy as np

from tests.support.graphs import make_model

PAIRS = {"past_key_values.0.key": "present.0.key", "past_key_values.0.value": "present.0.value"}


def small_decoder(mask_length='"past + length"', vocabulary=50, width=16):
    cache = f"float[batch,2,past,{width // 2}]"
    table = np.random.default_rng(0).standard_normal((vocabulary, width), np.float32) / width**0.25
    projections = " ".join(
        f"{n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, heads) {n} = Transpose<perm=[0,2,1,3]>({n}1)" for n in "qkv"
    )
    return make_model(
        f'(int64[batch,length] input_ids, int64[batch,{mask_length}] attention_mask, {cache} "past_key_values.0.key", '
        f'{cache} "past_key_values.0.value") => (logits, "present.0.key", "present.0.value")',
        f"""x = Gather(table, input_ids) {projections}
        "present.0.key" = Concat<axis=2>("past_key_values.0.key", k)
        "present.0.value" = Concat<axis=2>("past_key_values.0.value", v)
        keys = Transpose<perm=[0,1,3,2]>("present.0.key") s = MatMul(q, keys) scaled = Div(s, width)
        seen = Cast<to=9>(attention_mask) wide = Unsqueeze(seen, axes) masked = Where(wide, scaled, lowest)
        p = Softmax(masked) a = MatMul(p, "present.0.value") t = Transpose<perm=[0,2,1,3]>(a)
        r = Reshape(t, whole) h = Add(r, x) logits = MatMul(h, head)""",
        **dict.fromkeys(("wq", "wk", "wv"), (width, width)),
        table=table,
        head=table.T.copy(),
        heads=[0, 0, 2, -1],
        whole=[0, 0, -1],
        axes=[1, 2],
        lowest=-1e30,
        width=float(width),
    )


def step_feeds(new, past, batch=1):
    ids = np.random.default_rng(past).integers(0, 50, (batch, new))
    return {"input_ids": ids, "attention_mask": np.ones((batch, past + new), np.int64)}


def empty_caches(batch=1, width=16):
    return dict.fromkeys(PAIRS, np.zeros((batch, 2, 0, width // 2), np.float32))
