"""Continues a text by beam search with distilgpt2, whose cache is reordered on the device.

pip install optimum-onnx    # in an environment of its own, as it needs an older transformers
optimum-cli export onnx -m distilbert/distilgpt2 distilgpt2
python examples/beam_search.py distilgpt2 "The best way to learn a language is"
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import netconv

BEAMS, NEW_TOKENS = 4, 24


def search(session: netconv.Session, prompt: list[int], beams: int) -> Iterator[np.ndarray]:
    """Yields the beams' tokens after each step, the most likely beam first. An end token counts as any other."""
    session.reset()
    texts = new = np.array([prompt], np.int64)  # the prompt runs once, and the first reordering repeats its row
    scores = np.zeros(1, np.float32)
    while True:
        positions = np.tile(np.arange(texts.shape[1], dtype=np.int64), (len(texts), 1))
        feeds = {"input_ids": new, "attention_mask": np.ones_like(texts), "position_ids": positions[:, -new.shape[1] :]}
        logits = session.run(feeds)["logits"][:, -1]
        logits = logits - logits.max(axis=1, keepdims=True)
        totals = (logits + (scores - np.log(np.exp(logits).sum(axis=1)))[:, None]).ravel()
        best = np.argpartition(totals, -beams)[-beams:]
        best = best[np.argsort(-totals[best])]
        parents, tokens = np.divmod(best, logits.shape[1])
        session.reorder_state(parents)
        scores, new = totals[best], tokens[:, None]
        texts = np.concatenate([texts[parents], new], axis=1)
        yield texts


def continuations(folder: Path, text: str) -> list[str]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    steps = search(netconv.Session(folder / "model.onnx", state="auto"), tokenizer.encode(text), BEAMS)
    for _ in range(NEW_TOKENS):
        texts = next(steps)
    return [tokenizer.decode(tokens) for tokens in texts]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(*map(repr, continuations(Path(sys.argv[1]), sys.argv[2])), sep="\n")
