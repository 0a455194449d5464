"""Quantized models beside ONNX Runtime and OpenVINO on the same files, and beside their float originals."""

import statistics

import numpy as np
import onnx

import netconv
from benchmarks.sizes import medians
from benchmarks.whole_models import ROUNDS, mean_ms
from netconv.cli.output import print_markdown
from netconv.peers.onnx_runtime import onnxruntime_runner
from netconv.peers.openvino import openvino_runner
from tests.support.public_models import model_path
from tests.support.quantized_models import dynamic_minilm, smollm2_in_4_bits, static_path

NETWORKS = ("resnet18", "resnet50", "mobilenet_v2")
SECONDS = 0.4  # for each engine in each round


def ours(path):
    return netconv.Session(netconv.convert(path)).run


def onnxruntime(path):
    return onnxruntime_runner(onnx.load(path), path.parent, optimize=True)


def in_turns(engines, inputs, count=ROUNDS, seconds=SECONDS):
    """The first engine's time, and its speed beside each of the others."""
    for run in engines:
        run(inputs[0])
    rounds = [[mean_ms(run, inputs, seconds) for run in engines] for _ in range(count)]
    rows = ([first, *(other / first for other in others)] for first, *others in rounds)
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def cells(figures):
    return [f"{figures[0]:.1f}", *(f"{ratio:.0%}" for ratio in figures[1:])]


def networks():
    results = {}
    for name in NETWORKS:
        qdq, qoperator = static_path(name), static_path(name, "QOperator")
        for batch in (1, 8):
            images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
            peers = onnxruntime(qdq), onnxruntime(qoperator), openvino_runner(onnx.load(qdq), {"x": images.shape})
            results[name, batch] = in_turns(
                [ours(qdq), *peers, ours(model_path(name)), ours(qoperator)], [{"x": images}]
            )
    means = [f"{statistics.geometric_mean(column):.0%}" for column in zip(*results.values(), strict=True)]
    peers = ["vs onnxruntime>", "vs its QOperator>", "vs openvino>", "vs own float>", "vs own QOperator>"]
    rows = [[*case, *cells(figures)] for case, figures in results.items()]
    print_markdown(["model", "batch>", "netconv ms>", *peers], [*rows, ["geometric mean", "", "", *means[1:]]])


def transformers():
    random, path = np.random.default_rng(0), dynamic_minilm()
    sentences = [random.integers(2000, 20000, (1, length)) for length in random.integers(8, 129, 30)]
    inputs = [{"input_ids": ids, "attention_mask": ids**0, "token_type_ids": ids * 0} for ids in sentences]
    peers = onnxruntime(path), openvino_runner(onnx.load(path), {}), ours(model_path("minilm"))
    rows = [["minilm, dynamic", *cells(in_turns([ours(path), *peers], inputs))]]

    def step(report):
        (peer,) = report["peers"]
        assert peer["same_tokens"]
        return [1e3 / report["steps_per_second"], peer["speedup"]]

    flags = ["--decode", 128, "--input-shape", "sequence_length=8", "--vs", "onnxruntime"]
    rows.append(["smollm2, 4 bits", *cells(medians([smollm2_in_4_bits(), *flags], step)), "", ""])
    print_markdown(["model", "netconv ms>", "vs onnxruntime>", "vs openvino>", "vs own float>"], rows)
