"""Engines whose call is more than one run of a model. They run in the engines' processes, and so import little."""

import os
import site
import subprocess
import tempfile
from functools import partial

import numpy as np

from benchmarks.engines import onnxruntime_options
from netconv.base.cores import usable_cores

LEARNING_RATE = 1e-3


def netconv_decoder(path, count, first):
    import netconv

    return partial(decode, netconv.Session(path, state="auto"), count)


def onnxruntime_decoder(path, count, first):
    from tests.support.reference_decoder import ReferenceDecoder

    return partial(decode, ReferenceDecoder(path, options=onnxruntime_options()), count)


def decode(session, count, prompt):
    """Returns the `count` tokens that follow the prompt, each of which is the most likely one."""
    session.reset()
    tokens, new = [], prompt[None]
    for length in range(len(prompt), len(prompt) + count):
        positions = np.arange(length - new.size, length)[None]
        feeds = {"input_ids": new, "attention_mask": np.ones((1, length), np.int64), "position_ids": positions}
        new = session.run(feeds)["logits"][:, -1:].argmax(-1)
        tokens.append(new.item())
    return tokens


def netconv_trainer(path, first):
    import netconv

    trainer = netconv.Trainer(path, optimizer="sgd", lr=LEARNING_RATE)
    return lambda batch: trainer.step(*batch)


def torch_trainer(name, layout, first):
    import torch
    import torchvision

    torch.set_num_threads(usable_cores())
    layout = getattr(torch, layout)
    module = torchvision.models.get_model(name).to(memory_format=layout)
    optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE)

    def step(batch):
        x, labels = torch.from_numpy(batch[0]["x"]), torch.from_numpy(batch[1])
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(x.contiguous(memory_format=layout)), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def rapidocr_reader(packages, engine, first):
    """`packages` is the folder that RapidOCR is installed in."""
    from tests.support.library_programs import rapidocr

    site.addsitedir(packages)
    if engine == "netconv":
        import netconv.onnxruntime

        netconv.onnxruntime.install()
    read, _ = rapidocr()
    return read


def whole_process(command, first, empty_cache=False):
    """Each call runs the command to its end, with the input as further arguments."""

    def run(arguments):
        with tempfile.TemporaryDirectory() as folder:
            caches = {"NETCONV_CACHE_DIR": folder, "POCL_CACHE_DIR": folder} if empty_cache else {}
            subprocess.run([*command, *arguments], env=os.environ | caches, check=True)

    return run
