"""Generates text with SmolLM2-135M, whose cache stays on the device.

pip install optimum-onnx    # in an environment of its own, as it needs an older transformers
optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct smollm2
python examples/generate.py smollm2 "What is the capital of France?"
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import netconv

MOST_TOKENS = 128


def greedy(session: netconv.Session, prompt: list[int], count: int) -> Iterator[int]:
    session.reset()
    tokens, length = prompt, len(prompt)
    for _ in range(count):
        feeds = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(tokens), length, dtype=np.int64)[None],
        }
        tokens, length = [int(session.run(feeds)["logits"][0, -1].argmax())], length + 1
        yield tokens[0]


def answer(folder: Path, question: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    session = netconv.Session(netconv.convert(folder / "model.onnx"), state="auto")
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    tokens = []
    for token in greedy(session, prompt, MOST_TOKENS):
        if token == tokenizer.eos_token_id:
            break
        tokens.append(token)
    return tokenizer.decode(tokens)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(answer(Path(sys.argv[1]), sys.argv[2]))
