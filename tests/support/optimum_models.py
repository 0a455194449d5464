"""Published transformers as optimum exports them, kept in build/models."""

import site
import subprocess
import sysconfig
import venv
from pathlib import Path

from tests.support.public_models import FOLDER

_EXPORTS = {
    "distilbert": ("distilbert/distilbert-base-uncased", "feature-extraction"),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}


def exported(name):
    """The folder of the model's files."""
    folder, (repository, task) = FOLDER / name, _EXPORTS[name]
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        subprocess.run([_optimum(), "export", "onnx", "-m", repository, "--task", task, partial], check=True)
        partial.rename(folder)
    return folder


def _optimum():
    """It needs an older transformers than the tests, so it gets an environment of its own on top of theirs."""
    home = FOLDER.parent / "optimum"
    if not (program := home / "bin" / "optimum-cli").exists():
        venv.create(home, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
        (packages / "tests.pth").write_text("\n".join(site.getsitepackages()))
        subprocess.run([home / "bin" / "pip", "install", "-q", "optimum-onnx>=0.1,<0.2"], check=True)
    return program
