"""Greedy decoding with published models, against ONNX Runtime."""

import itertools

import numpy as np
import onnxruntime
import pytest

import netconv
from examples.beam_search import continuations, search
from examples.generate import answer
from tests.support.graphs import assert_close, decisions
from tests.support.optimum_models import exported
from tests.support.reference_decoder import ReferenceDecoder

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


@pytest.mark.parametrize("name", ["distilgpt2", "smollm2"])
def test_beam_search(name):
    path, prompt = exported(name) / "model.onnx", np.random.default_rng(0).integers(300, 5000, 40).tolist()
    searches = (search(each, prompt, 4) for each in (netconv.Session(path, state="auto"), ReferenceDecoder(path)))
    for actual, expected in itertools.islice(zip(*searches, strict=True), 40):
        np.testing.assert_array_equal(actual, expected)


def test_reordering_whispers_caches():
    """Two recordings get two beams each, and the beams later change recordings, so that every cache has to move."""
    path, random = exported("whisper") / "decoder_model_merged.onnx", np.random.default_rng(0)
    sessions = netconv.Session(path, state="auto"), ReferenceDecoder(path, batch=2)
    heard = random.standard_normal((2, 100, 384), np.float32)
    for step, indices in enumerate([[0, 0, 1, 1], [1, 1, 3, 2], [0, 1, 2, 2], [3, 0, 0, 2], [1, 0], [0]]):
        feeds = {"input_ids": random.integers(0, 5000, (len(heard), 1)), "use_cache_branch": np.array([step > 0])}
        assert_close(*(each.run(feeds | {"encoder_hidden_states": heard})["logits"] for each in sessions), 1e-3)
        for session in sessions:
            session.reorder_state(indices)
        heard = heard[indices]


def test_the_beam_search_example_finds_the_texts_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, text = exported("distilgpt2"), "The best way to learn a language is"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
    )
    model.generation_config.eos_token_id = None
    expected = model.generate(
        **tokenizer(text, return_tensors="pt"), num_beams=4, num_return_sequences=4, max_new_tokens=24
    )
    assert continuations(folder, text) == tokenizer.batch_decode(expected)
