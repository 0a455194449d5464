"""Models as they are deployed, with operators that only ONNX Runtime runs, and inputs for each of them."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from tests.support.detectors import export_torchvision, export_yolo
from tests.support.graphs import run_onnxruntime
from tests.support.public_models import cached, from_hub, model_path
from tests.support.quantized_models import quantize_static
from tests.support.torch_models import export

VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_PUBLISHED = {
    "piper": VOICE,
    "kokoro": (KOKORO, "onnx/model.onnx"),
    "whisper_decoder": ("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"),
}
_SSDLITE = "ssdlite320_mobilenet_v3_large"


def shipped_path(name):
    if name in _PUBLISHED:
        return from_hub(*_PUBLISHED[name])
    makers = {
        "ssdlite": _make_sparse_ssdlite,
        "ssdlite320": partial(export_torchvision, _SSDLITE),
        "faster_rcnn": partial(export_torchvision, "fasterrcnn_mobilenet_v3_large_320_fpn"),
        "mask_rcnn": partial(export_torchvision, "maskrcnn_resnet50_fpn", min_size=320, box_detections_per_img=20),
        "yolo11n": export_yolo,
        "resnet18_qoperator": partial(_make_quantized, form="QOperator", signed=False, per_channel=False),
        "resnet18_qdq": _make_quantized,
        "minilm_fused": _make_fused,
    }
    return cached(name, makers[name])


def shipped_feeds(name):
    """Two sets of inputs, of different sizes."""
    makers = {
        "ssdlite": _ssdlite_feeds,
        "piper": _piper_feeds,
        "whisper_decoder": _whisper_feeds,
        "resnet18_qoperator": _quantized_feeds,
        "minilm_fused": _minilm_feeds,
    }
    return makers[name]()


def _pictures(seed, count, height, width):
    """Overlapping coloured rectangles with some grain, between 0 and 1. Plain noise looks the same everywhere."""
    random = np.random.default_rng(seed)
    pictures = np.full((count, 3, height, width), 0.5)
    for picture in pictures:
        for _ in range(40):
            top, left = random.integers((height, width))
            rows, columns = random.integers(8, (height // 2, width // 2))
            picture[:, top : top + rows, left : left + columns] = random.random((3, 1, 1))
    return (0.9 * pictures + 0.1 * random.random(pictures.shape)).astype(np.float32)


def _make_sparse_ssdlite(path):
    """A high threshold leaves few detections, with scores too far apart for rounding to change their order."""
    export_torchvision(_SSDLITE, path, _pictures(0, 16, 320, 320), score_thresh=0.5)


def _ssdlite_feeds():
    return [{"x": _pictures(1, 1, 320, 320)[0]}, {"x": _pictures(2, 1, 375, 500)[0]}]


def _piper_feeds():
    """The scales are the noise, the length and the durations' noise. Without noise the voice is deterministic."""
    repository, file = VOICE
    ids = json.loads(from_hub(repository, f"{file}.json").read_text("utf-8"))["phoneme_id_map"]
    feeds = []
    for phonemes, length in (("həlˈoʊ wˈɜːld.", 1.0), ("nˈɛvɚ ɐ sˈaɪlənt ɹˈɔŋ ˈænsɚ.", 1.2)):  # noqa: RUF001
        sequence = [number for symbol in "_".join(f"^{phonemes}$") for number in ids[symbol]]
        feeds.append(
            {
                "input": np.array([sequence], np.int64),
                "input_lengths": np.array([len(sequence)], np.int64),
                "scales": np.array([0, length, 0], np.float32),
            }
        )
    return feeds


def _whisper_feeds():
    """One for each branch: a prompt without a cache, then a batch's next tokens with the cache of its prompts."""
    model = onnx.load(shipped_path("whisper_decoder"))
    caches = [info.name for info in model.graph.input if info.name.startswith("past_key_values")]
    random = np.random.default_rng(0)

    def prompt(tokens, batch):
        return {
            "input_ids": np.array([tokens] * batch, np.int64),
            "encoder_hidden_states": random.standard_normal((batch, 1500, 384), np.float32),
            "use_cache_branch": np.array([False]),
        } | {name: np.zeros((batch, 6, 0, 64), np.float32) for name in caches}

    english = [50258, 50259, 50359, 50363]  # start, English, transcribe, no timestamps
    first, earlier = prompt(english, 1), prompt([*english, 440], 2)
    outputs = run_onnxruntime(model, earlier)
    step = {"input_ids": outputs["logits"][:, -1:].argmax(-1), "use_cache_branch": np.array([True])}
    return [first, earlier | step | {name: outputs[name.replace("past_key_values", "present")] for name in caches}]


def _normalized_pictures(seed, count):
    return {"x": (_pictures(seed, count, 224, 224) - 0.45) / 0.225}


def _make_quantized(path, **options):
    import timm

    with tempfile.TemporaryDirectory() as folder:
        module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        source = export(module, torch.zeros(2, 3, 224, 224), Path(folder, "float.onnx"), do_constant_folding=True)
        quantize_static(source, path, [_normalized_pictures(0, 8)], **options)


def _quantized_feeds():
    return [_normalized_pictures(1, 1), _normalized_pictures(2, 3)]


def _make_fused(path):
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(model_path("minilm")), "bert", num_heads=12, hidden_size=384)
    fused.save_model_to_file(str(path))


def _minilm_feeds():
    """One sentence, then a padded batch."""
    random = np.random.default_rng(0)
    feeds = []
    for lengths in ([24], [17, 9, 5]):
        ids = np.zeros((len(lengths), max(lengths)), np.int64)
        for row, length in zip(ids, lengths, strict=True):
            row[:length] = [101, *random.integers(2000, 20000, length - 2), 102]  # [CLS], words, [SEP]
        mask = (ids > 0).astype(np.int64)
        feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    return feeds
