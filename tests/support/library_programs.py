"""Programs as the users of other libraries write them. Each runs in its library's own environment.

Each function opens its library, and returns a function of one input with the inputs to give it.
"""

import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SENTENCES = [
    "It rained all week.",
    "The train to the coast leaves at nine.",
    "Please close the window before you go to bed.",
    "We found a small red boat behind the old mill, and rowed it across the lake.",
]


def rapidocr(*pictures):
    from rapidocr_onnxruntime import RapidOCR

    ocr = RapidOCR()

    def read(picture):
        boxes, texts, scores = zip(*ocr(picture)[0], strict=True)
        return [texts, np.array(boxes), np.array(scores)]

    return read, pictures


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub.constants import HF_HUB_CACHE

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, "onnx/model.onnx")
    model = TextEmbedding(name, cache_dir=HF_HUB_CACHE)
    return lambda texts: [np.stack(list(model.embed(texts)))], [SENTENCES[:count] for count in range(1, 5)]


def piper(path):
    from piper import PiperVoice, SynthesisConfig

    voice, without_noise = PiperVoice.load(path), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda text: [chunk.audio_float_array for chunk in voice.synthesize(text, without_noise)], SENTENCES


def optimum(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), ORTModelForCausalLM.from_pretrained(folder)

    def generate(prompt):
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": tokenizer.eos_token_id}
        generated = model.generate(**prompt, max_new_tokens=12, do_sample=False, **options)
        return [generated.sequences.tolist(), np.stack(generated.logits)]

    return generate, [tokenizer(text, return_tensors="pt") for text in SENTENCES]


def optimum_with_binding(folder):
    """The model has one binding, so optimum cannot share it between threads."""
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(folder)(SENTENCES[1], return_tensors="pt")
    model = ORTModelForCausalLM.from_pretrained(folder, use_io_binding=True)
    return lambda beams: [model.generate(**prompt, max_new_tokens=12, num_beams=beams).tolist()], [3]


def magika(*files):
    from magika import Magika

    model = Magika()

    def identify(file):
        found = model.identify_path(Path(file))
        return [str(found.output.label), np.array(found.score)]

    return identify, files


def faster_whisper(*recordings):
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    def find_speech(audio):
        return [get_speech_timestamps(audio), get_vad_model()(audio[: len(audio) // 512 * 512])]

    return find_speech, [np.load(file) for file in recordings]


def ddddocr(*pictures):
    from ddddocr import DdddOcr
    from PIL import Image

    reader = DdddOcr(show_ad=False, beta=True)
    starts = [Image.open(pictures[2]).crop((10, 25 + 80 * line, 160 + 20 * line, 65 + 80 * line)) for line in range(4)]
    return lambda picture: [reader.classification(picture)], starts


def main(program, engine, task, output, *arguments):
    """The task is "first" for one answer, or "all"."""
    import onnxruntime

    session_class = onnxruntime.InferenceSession
    if engine == "netconv":
        import netconv.onnxruntime

        netconv.onnxruntime.install()
    answer, inputs = globals()[program](*arguments)
    if task == "first":
        answer(inputs[0])
        return
    found = {"answers": [answer(each) for each in inputs]}
    with ThreadPoolExecutor(min(4, len(inputs))) as pool:
        found["in_threads"] = list(pool.map(answer, inputs)) if len(inputs) > 1 else found["answers"]
    sessions = [each for each in gc.get_objects() if issubclass(type(each), session_class)]
    found["providers"] = {each.get_providers()[0] for each in sessions}
    found["has_compiled"] = "netconv.runtime.engine" in sys.modules
    Path(output).write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
