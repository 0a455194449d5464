"""Published transformers as optimum exports them, kept in build/models."""

import subprocess

from tests.support.public_models import FOLDER, tool_beside_the_tests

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
        optimum = tool_beside_the_tests("optimum", "optimum-cli", "optimum-onnx>=0.1,<0.2")
        subprocess.run([optimum, "export", "onnx", "-m", repository, "--task", task, partial], check=True)
        partial.rename(folder)
    return folder
