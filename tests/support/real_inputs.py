"""Photographs and sentences for the whole models. No two of a model's inputs are alike."""
# ruff: noqa: RUF001

import json

import numpy as np
import onnx
import torch
import transformers

from tests.support.detectors import photographs
from tests.support.graphs import run_onnxruntime
from tests.support.public_models import from_hub
from tests.support.shipped_models import KOKORO, VOICE, shipped_path

WHOLE_MODELS = ("ssdlite320", "faster_rcnn", "yolo11n", "piper", "kokoro", "whisper_decoder", "minilm_fused")
# Each with its pronunciation.
SENTENCES = {
    "Hello, world.": "həlˈoʊ, wˈɜːld.",
    "Never a silent wrong answer.": "nˈɛvɚ ɐ sˈaɪlənt ɹˈɔŋ ˈænsɚ.",
    "The train to the coast leaves at nine.": "ðə tɹˈeɪn tə ðə kˈoʊst lˈiːvz æt nˈaɪn.",
    "Please close the window before you go to bed.": "plˈiːz klˈoʊz ðə wˈɪndoʊ bɪfˌoːɹ juː ɡˌoʊ tə bˈɛd.",
    "It rained all week.": "ɪt ɹˈeɪnd ˈɔːl wˈiːk.",
    "We found a small red boat behind the old mill.": "wiː fˈaʊnd ɐ smˈɔːl ɹˈɛd bˈoʊt bɪhˌaɪnd ðɪ ˈoʊld mˈɪl.",
}


def real_inputs(name):
    if name == "yolo11n":
        return [{"images": picture[None]} for picture in photographs(640)]
    makers = {"piper": _piper, "kokoro": _kokoro, "whisper_decoder": _whisper, "minilm_fused": _minilm}
    return list(makers[name]()) if name in makers else [{"x": picture} for picture in photographs()]


def _piper():
    """With the noise that the voice is published with."""
    settings = json.loads(from_hub(VOICE[0], f"{VOICE[1]}.json").read_text("utf-8"))
    scales = np.float32([settings["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")])
    for phonemes in SENTENCES.values():
        ids = [number for symbol in "_".join(f"^{phonemes}$") for number in settings["phoneme_id_map"][symbol]]
        yield {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": scales}


def _kokoro():
    """The style is a seeded one, of the size that its voices have."""
    ids = json.loads(from_hub(KOKORO, "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    style = np.float32(0.1 * np.random.default_rng(0).standard_normal((1, 256)))
    for phonemes in SENTENCES.values():
        yield {"input_ids": np.int64([[0, *map(ids.get, phonemes), 0]]), "style": style, "speed": np.float32([1])}


def _whisper():
    """A transcription of the voice's speech: the prompt, and then each token with the cache so far."""

    (speech,) = run_onnxruntime(onnx.load(shipped_path("piper")), [*_piper()][-1]).values()
    speech = np.interp(np.arange(0, speech.size, 22_050 / 16_000), np.arange(speech.size), speech.ravel())
    features = transformers.WhisperFeatureExtractor()(speech, sampling_rate=16_000, return_tensors="pt")
    with torch.no_grad():
        (heard,) = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder(**features).values()
    model = onnx.load(shipped_path("whisper_decoder"))
    caches = [info.name for info in model.graph.input if info.name.startswith("past_key_values")]
    feeds = {"input_ids": np.int64([[50258, 50259, 50359, 50363]]), "encoder_hidden_states": heard.numpy()}
    feeds |= {"use_cache_branch": np.array([False])} | dict.fromkeys(caches, np.zeros((1, 6, 0, 64), np.float32))
    for step in range(12):
        yield feeds
        outputs = run_onnxruntime(model, feeds)
        feeds = feeds | {"input_ids": outputs["logits"][:, -1:].argmax(-1), "use_cache_branch": np.array([True])}
        feeds |= {n: outputs[n.replace("past_key_values", "present")] for n in caches if not step or "decoder" in n}


def _minilm():
    tokenizer, sentences = transformers.AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2"), [*SENTENCES]
    for count in range(1, len(sentences) + 1):
        yield dict(tokenizer(" ".join(sentences[-count:]), return_tensors="np", return_token_type_ids=True))
