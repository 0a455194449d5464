"""Greedy decoding with published models, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import netconv
from examples.generate import answer
from tests.support.graphs import assert_close, decisions
from tests.support.optimum_models import exported

pytestmark = pytest.mark.slow
COUNT = 128


def greedy(run, first, following):
    """Each step's logits. A cache that `run` returns is passed back."""
    feeds, steps = first, []
    for _ in range(COUNT):
        outputs = run(feeds)
        steps.append(outputs["logits"][:, -1])
        caches = {name.replace("present", "past_key_values"): y for name, y in outputs.items() if "present" in name}
        caches = {name: y if y.size else feeds[name] for name, y in caches.items()}
        feeds = caches | following(feeds) | {"input_ids": steps[-1].argmax(-1)[:, None]}
    return np.array(steps)


def assert_same_tokens(path, first, following):
    reference, model = onnxruntime.InferenceSession(path), netconv.convert(path)
    names, caches = [y.name for y in reference.get_outputs()], [x for x in reference.get_inputs() if "past" in x.name]
    empty = {x.name: np.zeros((len(first["input_ids"]), x.shape[1], 0, x.shape[3]), np.float32) for x in caches}
    expected = greedy(lambda feeds: dict(zip(names, reference.run(None, feeds), strict=True)), empty | first, following)
    for state, start in ((None, empty | first), ("auto", first)):
        actual = greedy(netconv.Session(model, state=state).run, start, following)
        np.testing.assert_array_equal(actual.argmax(-1), expected.argmax(-1))
        assert_close(actual, expected, 1e-3)
    assert len(np.unique(expected.argmax(-1))) > 1
    assert decisions(model, "fuse-attention", "applied")
    assert decisions(model, "tie-weights", "applied")


@pytest.mark.parametrize(("batch", "length"), [(1, 9), (1, 768), (3, 20)])
@pytest.mark.parametrize("name", ["distilgpt2", "smollm2"])
def test_language_model(name, batch, length):
    def following(feeds):
        mask = np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
        return {"attention_mask": mask, "position_ids": feeds["position_ids"][:, -1:] + 1}

    mask = (np.arange(length) >= 4 * np.arange(batch)[:, None]).astype(np.int64)  # padded on the left
    ids = np.random.default_rng(0).integers(300, 5000, mask.shape)
    first = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clip(0)}
    assert_same_tokens(exported(name) / "model.onnx", first, following)


def test_whisper():
    path, spectrum = exported("whisper") / "encoder_model.onnx", np.random.default_rng(0).normal(0, 0.3, (1, 80, 3000))
    feeds = {"input_features": spectrum.astype(np.float32)}
    (heard,) = onnxruntime.InferenceSession(path).run(None, feeds)
    assert_close(netconv.Session(netconv.convert(path)).run(feeds)["last_hidden_state"], heard, 1e-3)
    first = {"input_ids": np.array([[50258, 50259, 50359, 50363]]), "encoder_hidden_states": heard}
    assert_same_tokens(
        path.with_name("decoder_model_merged.onnx"),
        first | {"use_cache_branch": np.array([False])},
        lambda feeds: {"encoder_hidden_states": heard, "use_cache_branch": np.array([True])},
    )


def test_the_example_answers():
    assert "Paris" in answer(exported("smollm2"), "What is the capital of France?")
