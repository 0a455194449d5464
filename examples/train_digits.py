"""Trains a small CNN on handwritten digits, saves it as ONNX, and tests that file in ONNX Runtime.

pip install scikit-learn
python -m examples.train_digits digits.onnx

The 1,797 images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak,
from the UCI Machine Learning Repository.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits

import netconv
from examples.small_cnn import save_small_cnn

EPOCHS, BATCH, HELD_OUT = 20, 32, 357


def main(output: Path) -> float:
    images, labels = load_digits(return_X_y=True)
    images, random = np.float32(images.reshape(-1, 1, 8, 8) / 16), np.random.default_rng(0)
    held_out, seen = np.split(random.permutation(len(labels)), [HELD_OUT])
    with tempfile.TemporaryDirectory() as folder:
        trainer = netconv.Trainer(
            save_small_cnn(Path(folder, "new.onnx"), channels=1, size=8), optimizer="adam", lr=3e-3
        )
    for epoch in range(1, EPOCHS + 1):
        batches = random.permutation(seen).reshape(-1, BATCH)
        print(f"Epoch {epoch}: loss {np.mean([trainer.step({'image': images[b]}, labels[b]) for b in batches]):.4f}")
        trainer.lr *= 0.85
    netconv.save(trainer.model(), output)
    (scores,) = onnxruntime.InferenceSession(output).run(None, {"image": images[held_out]})
    accuracy = float(np.mean(scores.argmax(1) == labels[held_out]))
    print(f"In ONNX Runtime, {output} gets {accuracy:.1%} of {HELD_OUT} held-out digits right.")
    return accuracy


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "digits.onnx"))
