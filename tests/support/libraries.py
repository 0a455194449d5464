"""Libraries that are built on ONNX Runtime, each in an environment of its own, and their inputs."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont

from tests.support.graphs import run_onnxruntime
from tests.support.library_programs import SENTENCES
from tests.support.optimum_models import exported
from tests.support.public_models import from_hub, from_wheel, tool_beside_the_tests
from tests.support.real_inputs import real_inputs
from tests.support.shipped_models import VOICE, shipped_path

ROOT = Path(__file__).parents[2]
# By program: its environment, and what that installs.
LIBRARIES = {
    "rapidocr": ("rapidocr", "rapidocr-onnxruntime==1.4.4"),
    "fastembed": ("fastembed", "fastembed>=0.9,<0.10"),
    "piper": ("piper", "piper-tts>=1.8,<2"),
    "optimum": ("optimum", "optimum-onnx>=0.1,<0.2"),
    "optimum_with_binding": ("optimum", "optimum-onnx>=0.1,<0.2"),
    "magika": ("magika", "magika>=1,<2"),
    "faster_whisper": ("faster-whisper", "faster-whisper>=1.2,<2"),
    "ddddocr": ("ddddocr", "ddddocr>=1.6,<2"),
}


def command(program, engine, task, folder):
    """The command that runs the program. Its inputs and its result are files in the folder."""
    environment, requirement = LIBRARIES[program]
    python = tool_beside_the_tests(environment, "python", requirement)
    arguments = program, engine, task, folder / "result", *_arguments(program, folder)
    return [str(each) for each in (python, "-P", Path(__file__).with_name("library_programs.py"), *arguments)]


def environment():
    return os.environ | {"PYTHONPATH": str(ROOT)}


def result_of(program, engine, task, folder):
    subprocess.run(command(program, engine, task, folder), env=environment(), check=True)
    return pickle.loads((folder / "result").read_bytes())


def _arguments(program, folder):
    if program in ("rapidocr", "ddddocr"):
        return _pictures(folder)
    if program == "magika":
        return [_pictures(folder)[0], *(ROOT / name for name in ("setup.py", "README.md", "runtime/c/netconv_load.c"))]
    if program == "faster_whisper":
        return _recordings(folder)
    if program == "piper":
        from_hub(VOICE[0], f"{VOICE[1]}.json")
        return [shipped_path("piper")]
    return [exported("distilgpt2")] if program.startswith("optimum") else []


def _pictures(folder):
    """scikit-image's scan of a page, and printed lines in pictures of three sizes."""
    paths = [folder / f"{number}.png" for number in range(4)]
    paths[0].write_bytes(from_wheel("scikit-image", "0.25.2", "skimage/data/page.png").read())
    for path, (size, lines) in zip(paths[1:], [((900, 200), 2), ((1000, 400), 4), ((1100, 760), 9)], strict=True):
        picture = Image.new("RGB", size, "white")
        for line in range(lines):
            ImageDraw.Draw(picture).text((20, 30 + 80 * line), SENTENCES[line % 4], "black", ImageFont.load_default(26))
        picture.save(path)
    return paths


def _recordings(folder):
    """Piper's speech between silences, at 16 kHz."""
    paths = [folder / f"{number}.npy" for number in range(3)]
    for path, feeds in zip(paths, real_inputs("piper"), strict=False):
        if not path.exists():
            (speech,) = run_onnxruntime(onnx.load(shipped_path("piper")), feeds).values()
            speech = np.interp(np.arange(0, speech.size, 22_050 / 16_000), np.arange(speech.size), speech.ravel())
            np.save(path, np.pad(np.float32(speech), 16_000))
    return paths
